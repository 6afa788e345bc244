# The built-in model. `make model` trains it, in the folder of the reference data.
format_version: 1
data:
  classes:
    ground: [2]
    vegetation: [5, 3, 4]
    building: [6]
    other: [1]
    low_noise: [7]
    high_noise: [18]
  density: 25
  voxel_size: 0.625
  scales: 3
  warmup:
    # Water counts as ground, and bridges and masts as other.
    - &france
      name: Varied
      path: aerial/
      classes: {ground: [2, 9], vegetation: [3, 4, 5], building: [6], other: [1, 17, 64], low_noise: [7], high_noise: [18]}
      weight: 14
    - &france_moved {<<: *france, options: {copies: 4, relief: 0.9}, weight: 2.5}
    - &france_thinned {<<: *france, options: {copies: 8, relief: 0.7, density: [0.15, 6]}, weight: 0.7}
    # Here 1 is trees as well as cars.
    - &netherlands
      name: Varied
      path: ahn/
      classes: {ground: [2, 9], vegetation: [1], building: [6], other: [1, 26], low_noise: [7], high_noise: [18]}
      weight: 4
    - &netherlands_thinned {<<: *netherlands, options: {copies: 6, relief: 0.6, density: [0.15, 6]}, weight: 0.8}
    # Here much of the ground was left in low vegetation.
    - &new_zealand
      name: Varied
      path: steep/
      classes: {ground: [2, 3], vegetation: [3, 4, 5], low_noise: [7], high_noise: [18]}
      options: {copies: 2}
      weight: 6
    - &new_zealand_thinned {<<: *new_zealand, options: {copies: 6, density: [0.15, 4]}, weight: 1.5}
    - &dense {name: Simulated, options: {scenes: 110, density: [2.5, 30]}}
    - &sparse {name: Simulated, options: {scenes: 130, density: [0.13, 2.5]}, weight: 1.2}
    - {name: Simulated, options: {scenes: 70, density: [3, 30], rugged: true}, weight: 1.2}
    - &sparse_rock {name: Simulated, options: {scenes: 40, density: [0.13, 2.5], rugged: true}, weight: 1.2}
  # The same, with rougher rock. Only `train` has the penalty on unsteady labels, which is slow.
  pretrain: &later
    - *france
    - *france_moved
    - *france_thinned
    - *netherlands
    - *netherlands_thinned
    - *new_zealand
    - *new_zealand_thinned
    - *dense
    - *sparse
    - *sparse_rock
    - {name: Simulated, options: {scenes: 60, density: [5, 30], rugged: true, plan_error: 0.16}, weight: 2.5}
  train: *later
  val:
    - *france
    - {<<: *france, options: {copies: 4, relief: 0.7, density: [0.15, 6]}}
    - {name: Simulated, options: {scenes: 4}}
dataloader:
  batchsize: 5
  num_workers: 1
network:
  widths: [32, 64, 96, 128]
  head_width: 48
training:
  steps: 7000
  crop_cells: 3
  scored_points: 6000
  phases: {warmup: 0.74499, pretrain: 0.17501}
  learning_rate: 0.008
  consistency: 1.5
  crops_per_file: 10
  class_balance: 0.6
  class_weights: [1, 1, 1, 0.4, 0.6, 0.6]
  augmentation: {thinning: 0.2, tilt: 0.15, field_dropout: 0.35, mixed_sensors: 0.15, low_buildings: 0.25}
