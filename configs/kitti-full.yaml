# PointPillars at its published size, for all of KITTI on a GPU. It has not yet been run to its end.
#   pointmill train configs/kitti-full.yaml data.path=kitti/ --out runs/kitti-full
format_version: 1
task: detection
data:
  range: [0, -39.68, -3, 69.12, 39.68, 1]
dataloader:
  batchsize: 4
  num_workers: 8
network:
  name: PointPillars
  preset: published
training:
  epochs: 80
  crop: 0
  optimizer: {type: OneCycleAdam, weight_decay: 0.01, beta2: 0.99, clip_norm: 10}
  schedule: {type: OneCycle, lr_max: 0.003}
  augmentation: {paste: 15, turn: 0.785}
