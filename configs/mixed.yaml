# Two surveys with different codes. AHN has no code for vegetation: its 1 may be either class.
format_version: 1
data:
  classes:
    ground: [2]
    vegetation: [5, 3, 4]
    building: [6]
    other: [1]
  train:
    - path: data/aerial/
    - path: data/ahn/
      classes: {ground: [2], building: [6], vegetation: [1], other: [1]}
      weight: 0.5
training:
  time: 5m
  summary: {record_for: [valid]}
