format_version: 1
task: segmentation
data:
  path: null
  label_field: null
  units: null
  columns: null
  classes:
    ground: [2]
    vegetation: [5, 3, 4]
    building: [6]
  options: {}
  use_voxel: false
  warmup: []
  pretrain: []
  train:
  - path: null
    label_field: null
    units: null
    columns: null
    name: Simulated
    classes: null
    weight: 1.0
    options:
      scenes: 1
      density: [1, 1]
  val:
  - path: null
    label_field: null
    units: null
    columns: null
    name: Simulated
    classes: null
    weight: 1.0
    options:
      scenes: 1
      density: [1, 1]
  test: []
  sensor: aerial
  density: 1.0
  voxel_size: 1.5625
  scales: 1
  fields:
    intensity: optional
    returns: optional
    color: unused
    viewpoint: unused
  context_network: context-1
  keep: []
  class_bias: {}
  priors: false
  check_feet: false
data_wrapper: SegmentationWrapper
dataloader:
  batchsize: 2
  batchsize_eval: null
  num_workers: 0
network:
  name: DeLA
  widths: [8, 8]
  blocks: [1, 1]
  subsampling: null
  neighbours: 9
  head_width: 8
training:
  time: 120.0
  steps: null
  epochs: null
  seed: 0
  init: /tmp/tmph4ylv7wl/segmentation/model
  learning_rate: 0.0001
  schedule: null
  optimizer:
    type: Adam
    weight_decay: 0.0
    decay_towards: zero
    beta1: 0.9
    beta2: 0.999
    epsilon: 1.0e-08
    clip_norm: 1.0
  precision: float32
  phases:
    warmup: 0.1
    pretrain: 0.3
  validate_every: null
  save_every: null
  stop_at: null
  summary:
    record_for: []
    max_pts: 20000
    max_outputs: 1
  fixes: null
  crop_cells: 2
  crop_points: null
  scored_points: 3000
  crops_per_file: null
  class_balance: 0.7
  augmentation:
    thinning: 0.1
    rotate: true
    mirror: true
    scale: 0.2
    tilt: 0.3
    jitter: 0.0
    brightness: 0.5
    mixed_sensors: 0.0
    field_dropout: 0.2
    low_buildings: 0.5
    rough_buildings: 0.2
    bare_roofs: 0.0
    closed_crowns: 0.0
    strip_offsets: 0.0
    wrong_context: 0.3
    building_brightness: 0.7
  transforms: []
  loss: null
  class_weights: null
  soft_iou: 1.0
  consistency: 3.0
  anchor: 0.0
quantization:
  weight_bits: 7
  per_channel: true
  symmetric: false
  moving_rate: 1.0
  mode: ptq
  layers: [Linear, Conv2D, Conv2DTranspose]
  batches: 8
  tolerance: 0.03
