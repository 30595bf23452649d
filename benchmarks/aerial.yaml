# The settings that made the built-in model. docs/aerial.md has the command.
format_version: 1
classes: {ground: [2], vegetation: [5, 3, 4], building: [6], other: [1, 64]}
features: [one, returns, height, relief]
network: kpconvx
stochastic_depth: 0.1
cell_size: 0.3
crop_shape: cylinder
crop_radius: 13
batch_points: 28000
augment_scale: [0.8, 1.25]
augment_noise: 0.01
augment_density: 0.1
augment_slope: 0.9
augment_returns_drop: 0.15
weight_decay: 0.05
batch_norm_momentum: 0.02
steps_per_epoch: 500
val_steps: 10
minutes: 70
