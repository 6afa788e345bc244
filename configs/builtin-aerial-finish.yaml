# The second stage of the built-in model. It sees each crop on two grids, and leans more to buildings.
_base_: builtin-aerial.yaml
dataloader:
  batchsize: 3
training:
  steps: 11000
  seed: 1
  learning_rate: 0.004
  consistency: 1.5
  class_weights: [1, 1, 1.6, 0.35, 0.5, 0.8, 0.7, 0.5, 0.5]
