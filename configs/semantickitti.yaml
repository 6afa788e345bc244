# The layout of the folder brings the classes, the splits and the defaults for a spinning sensor.
#   pointmill train configs/semantickitti.yaml data.path=SemanticKITTI/ --out runs/kitti
format_version: 1
data:
  train: [SemanticKITTI]
training:
  time: 10m
