# Cars, pedestrians and cyclists from KITTI, on a CPU.
#   pointmill train configs/kitti.yaml data.path=kitti/ --out runs/kitti
format_version: 1
task: detection
training:
  time: 10m
