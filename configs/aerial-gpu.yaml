# A larger network on larger crops, for one GPU or several.
#   pointmill train configs/aerial-gpu.yaml data.path=tiles/ --processes 4 --out runs/large
_base_: aerial.yaml
dataloader:
  batchsize: 8
  num_workers: 8
network:
  preset: large
training:
  epochs: 100
  learning_rate: 0.004
  crop_cells: 4
  scored_points: 20000
  validate_every: 2000
