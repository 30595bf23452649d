"""Settings of a run's course: its length, its optimiser, its loss and its records."""

from typing import Annotated, Literal

from pydantic import Field

from kpconv.settings.base import (
    PREDICTION,
    RUN,
    TRAINING,
    Count,
    Few,
    Listed,
    NonNegative,
    Positive,
    Range,
    Settings,
)


class Training(Settings):
    minutes: Annotated[Positive | None, RUN] = None
    epochs: Annotated[Count | None, RUN] = None
    steps_per_epoch: Annotated[Count, TRAINING] = 200
    val_steps: Annotated[int, Field(ge=1, le=10**6), TRAINING] = 20
    accumulate: Annotated[Few, TRAINING] = 1
    precision: Annotated[Literal["float32", "bfloat16"], TRAINING | PREDICTION] = "float32"
    optimizer: Annotated[Literal["muon", "adamw", "sgd"], TRAINING] = "muon"
    learning_rate: Annotated[Positive, TRAINING] = 1e-2
    momentum: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.9
    weight_decay: Annotated[NonNegative, TRAINING] = 1e-2
    warmup: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.05
    warmup_curve: Annotated[Literal["linear", "exponential"], TRAINING] = "linear"
    tenfold_decay_epochs: Annotated[Positive | None, TRAINING] = None
    steady_epochs: Annotated[int, Field(ge=0), TRAINING] = 0
    gradient_clip: Annotated[Positive, TRAINING] = 100.0
    average_weights: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.0
    best_by: Annotated[str | None, TRAINING] = None
    class_weights: Annotated[
        Literal["none", "inverse_sqrt"] | Annotated[list[NonNegative], Listed], TRAINING
    ] = "inverse_sqrt"
    label_smoothing: Annotated[float, Field(ge=0, lt=1), TRAINING] = 0.0
    focal_gamma: Annotated[float, Field(ge=0, le=10), TRAINING] = 0.0
    lovasz_weight: Annotated[NonNegative, TRAINING] = 0.0
    remember: Annotated[NonNegative, TRAINING] = 0.0
    rehearse: Annotated[bool, TRAINING] = False
    freeze_encoder: Annotated[bool, TRAINING] = False
    deform_power: Annotated[NonNegative, TRAINING] = 1.0
    deform_learning_factor: Annotated[NonNegative, TRAINING] = 0.1
    checkpoint_every: Annotated[Count, RUN] = 50
    save_kernel_points: Annotated[bool, TRAINING] = False
    report_memory: Annotated[bool, TRAINING] = False
    tensorboard: Annotated[bool, RUN] = False
    seed: Annotated[int, Field(ge=0, lt=2**63), TRAINING] = 0
    tag: Annotated[Annotated[str, Field(coerce_numbers_to_str=True)] | None, TRAINING] = None


class Facts(Settings):
    """What training finds out about a model, and stores with it. Nobody needs to set these."""

    trained_density: Annotated[Range | None, TRAINING] = None
    val_classes: Annotated[list[str], Listed, RUN] = []
    own_loss: Annotated[str | None, RUN] = None
    own_transform: Annotated[str | None, RUN] = None
    own_optimizer: Annotated[str | None, RUN] = None
    check_airborne: Annotated[bool, PREDICTION | RUN] = False
