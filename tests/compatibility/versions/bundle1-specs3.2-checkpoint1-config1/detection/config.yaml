format_version: 1
task: detection
data:
  path: null
  label_field: null
  units: null
  columns: null
  classes:
    Car: [Car]
    Pedestrian: [Pedestrian]
  options: {}
  use_voxel: false
  warmup: []
  pretrain: []
  train:
  - path: null
    label_field: null
    units: null
    columns: null
    name: SimulatedDrives
    classes: null
    weight: 1.0
    options:
      scenes: 3
  val:
  - path: null
    label_field: null
    units: null
    columns: null
    name: SimulatedDrives
    classes: null
    weight: 1.0
    options:
      scenes: 3
  test: []
  ignored: []
  range: [0.0, -25.6, -3.0, 40.96, 25.6, 1.0]
  shapes:
    Car: [4.03, 1.73, 1.49, -0.95]
    Pedestrian: [0.68, 0.71, 1.75, -0.83]
data_wrapper: DetectionWrapper
dataloader:
  batchsize: 2
  batchsize_eval: null
  num_workers: 0
network:
  name: CenterPoint
  backbone: pillars
  coding: centres
  pillar_size: 0.32
  pillar_points: 8
  encoder: [32]
  voxel_height: 0.1
  voxel_widths: [16, 32, 64, 64]
  voxel_blocks: [1, 2, 2, 2]
  voxel_output: 128
  residual: false
  widths: [8, 8, 8]
  blocks: [2, 2, 2]
  strides: [2, 2, 2]
  neck: [8, 8, 8]
  output_stride: 2
  head_width: 8
  branches: false
  refinements: 1
  candidates: 1000
  nms_iou: 0.1
  most_boxes: 64
  score_threshold: 0.5
  conventions: null
  options: {}
training:
  time: null
  steps: 200
  epochs: null
  seed: 0
  init: null
  learning_rate: null
  schedule: null
  optimizer:
    type: Muon
    weight_decay: 0.05
    decay_towards: zero
    beta1: 0.9
    beta2: 0.999
    epsilon: 1.0e-08
    clip_norm: 1.0
  precision: auto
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
  crop: 30.0
  augmentation:
    paste: 12
    paste_points: 5
    simulated: 600
    scatter: true
    occlusion: 0.3
    object_turn: 0.1
    object_shift: 0.0
    object_scale: 0.1
    mirror: true
    reverse: false
    turn: 0.5
    scale: 0.05
    shift: 0.2
    thinning: 0.7
    brightness: 0.5
    field_dropout: 0.2
  transforms: []
  loss: null
  box_weight: null
  matching: {}
quantization: null
