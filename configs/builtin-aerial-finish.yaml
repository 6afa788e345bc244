# The second stage of the built-in model. It leans less on the context network, and more to buildings.
_base_: builtin-aerial.yaml
training:
  steps: 1900
  seed: 1
  learning_rate: 0.0015
  class_weights: [1, 1, 1.6, 0.35, 0.5, 0.8, 0.7, 0.5, 0.5]
  augmentation: {wrong_context: 0.5}
