# Ground, vegetation and buildings from a folder of labelled tiles.
#   pointmill train configs/aerial.yaml data.path=tiles/ --out runs/aerial
format_version: 1
data:
  classes:
    ground: [2]
    vegetation: [5, 3, 4]
    building: [6]
training:
  time: 5m
