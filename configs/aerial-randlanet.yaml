# The job of aerial.yaml, with RandLA-Net as the network.
_base_: aerial.yaml
network:
  name: RandLANet
training:
  consistency: 0
