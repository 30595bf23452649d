format_version: 3
columns: []
unit: metre
force_unit: null
z_unit: null
up: z
check_up: true
swap_up: false
crop_shape: cylinder
task: cloud_segmentation
dataset: null
classes:
  unclassified: [1]
  ground: [2]
  high_vegetation: [5]
categories: {}
label_field: null
edits: []
batch_fields: []
train_data: [tile.laz]
val_data: []
val_folders: none
held_out: []
rooms: false
frames: 1
holdout: 0.2
holdout_shape: strip
cell_size: 0.5
features: [one, returns, above_terrain]
feature_scaling: {}
normalize_shapes: false
augment_returns_drop: 0.0
network: kpconvd_context
architecture: [stem, cell_pool, kpconvd_slim, kpconvd_slim, cell_pool, 
    kpconvd_slim, context, kpconvd_slim, cell_pool, kpconvd_slim, kpconvd_slim, 
    nearest_upsample, unary, nearest_upsample, unary, kpconvd_slim, 
    nearest_upsample, unary, nearest_upsample, unary]
width: 4
width_growth: 1.25
cell_growth: 2.5
conv_radius: 2.1
stochastic_depth: 0.0
frozen_norms: 0.3
neighbor_search: radius
head_norm: false
neighbor_limits: [9, 23, 24, 19, 8]
outputs: null
subclasses: {}
kernel_size: 15
fixed_kernel_points: center
extent: 1.2
influence: linear
aggregation: sum
batch_norm: true
batch_norm_momentum: 0.1
deform_radius: 5.0
modulated: false
crop_radius: 6.0
sampling: balanced
crops_per_batch: 5
batch_points: 1246
test_protocol: single
augment_rotation: vertical
augment_scale: [0.9, 1.1]
augment_anisotropic: true
augment_mirror: [x]
augment_noise: 0.001
turn_grids: false
augment_color_drop: 0.2
augment_density: 1.0
augment_slope: 0.0
minutes: null
epochs: 1
steps_per_epoch: 30
val_steps: 1
accumulate: 1
precision: float32
optimizer: muon
learning_rate: 0.01
momentum: 0.9
weight_decay: 0.01
warmup: 0.05
warmup_curve: linear
tenfold_decay_epochs: null
steady_epochs: 0
gradient_clip: 100.0
class_weights: inverse_sqrt
label_smoothing: 0.0
focal_gamma: 0.0
lovasz_weight: 0.0
remember: 0.0
rehearse: false
freeze_encoder: false
deform_power: 1.0
deform_learning_factor: 0.1
checkpoint_every: 50
save_kernel_points: false
report_memory: false
tensorboard: false
seed: 0
trained_density: [2.0, 2.0]
val_classes: [unclassified, ground, high_vegetation]
own_loss: null
check_airborne: false
