# The same job for RandLA-Net.
_base_: aerial.yaml
network:
  name: RandLANet
training:
  consistency: 0
