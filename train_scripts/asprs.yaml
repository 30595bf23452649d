# The built-in model's network, and how to train it. train_asprs.py reads them.
format_version: 1
# 70 to 74 are partial labels. The classes that `aerial` merges stand together.
classes:
  ground: [2, 72]
  water: [9, 72]
  vegetation: [5, 3, 4, 70, 71, 73, 74]
  building: [6, 70, 73]
  bridge: [17, 70, 73]
  other: [1, 64, 70, 71, 73, 74]
  wire: [14, 70, 71]
  pylon: [15, 70, 71]
  low_noise: [7, 70, 73]
  high_noise: [18, 70, 73]
features: [one, returns, above_terrain, ground_and_gaps]
# The default network, with three more blocks and wider coarse levels.
network: kpconvd_context
architecture: [
  stem, cell_pool, kpconvd_slim, kpconvd_slim, cell_pool, kpconvd_slim,
  context, kpconvd_slim, kpconvd_slim, cell_pool, kpconvd_slim, kpconvd_slim,
  nearest_upsample, unary, kpconvd_slim, nearest_upsample, unary, kpconvd_slim,
  nearest_upsample, unary, kpconvd_slim, nearest_upsample, unary,
]
width_growth: 1.45
cell_size: 0.3
crop_shape: cylinder
crop_radius: 9
sampling: tempered
class_weights: [0.85, 0.7, 1, 1, 1.4, 3, 2, 2, 1, 1]
# Without it, pylons and bridges have too few points to be learnt in good time.
lovasz_weight: 0.5
crops_per_batch: 8
batch_points: 20000
neighbor_limits: [16, 24, 28, 28, 26]
augment_scale: [0.85, 1.2]
augment_noise: 0.01
augment_returns_drop: 0.3
batch_norm_momentum: 0.02
learning_rate: 0.002
weight_decay: 0.03
warmup: 0.02
steps_per_epoch: 500
val_steps: 8
# Enough for a run that starts from a model. See docs/built-in.md.
epochs: 32
checkpoint_every: 10
average_weights: 0.998
frozen_norms: 0.3
# A run that starts from a model is free to leave its answers.
remember: 0
rehearse: false
# For prediction.
judge_objects: true
check_airborne: true
