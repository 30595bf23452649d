# kpconv train --config datasets/example.yaml
# Paths count from the folder that the command runs in. What is left out is proposed from the data.
format_version: 2
train_data: [tiles/train]
val_data: [tiles/val]
classes:
  ground: [2]
  vegetation: [5, 3, 4]
  building: [6]
  other: [1, 64]
features: [one, returns, height, relief]
cell_size: 0.3
minutes: 30
