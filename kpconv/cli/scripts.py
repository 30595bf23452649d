"""The command lines of train_scripts/, test_scripts/ and utils/."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from kpconv.cli import options
from kpconv.cli.console import print_json, run_alone
from kpconv.cli.imports import Imports
from kpconv.cli.show import inspect, view
from kpconv.cli.train import run_training
from kpconv.errors import SettingsError

if TYPE_CHECKING:
    from kpconv.metrics import Scores

_Data = Annotated[
    Path | None, Option(metavar="DIR", help="The data set's root; by default datasets/<Name>.")
]
# Small enough to show a falling loss in half a minute on a laptop.
_DEMO_SETTINGS = {
    "width": 16,
    "crops_per_batch": 3,
    "accumulate": 1,
    "optimizer": "adamw",
    "momentum": 0.9,
    "batch_norm_momentum": 0.1,
    "tenfold_decay_epochs": None,
    "steps_per_epoch": 50,
    "val_steps": 5,
}


def train_benchmark(name: str, arguments: Sequence[str] | None = None) -> None:
    def command(
        out: Annotated[Path | None, Argument(metavar="[RUN]", help="The run's folder.")] = None,
        data: _Data = None,
        minutes: options.Minutes = None,
        epochs: options.Epochs = None,
        seed: options.Seed = None,
        device: options.Device = None,
        overrides: options.Overrides = None,
        finetune: options.Finetune = None,
        resume: Annotated[bool, Option("--resume", help="Continue RUN.")] = False,
        folds: Annotated[
            bool, Option("--folds", help="Train and score a run for each fold, and pool them.")
        ] = False,
        seeds: Annotated[
            int | None, Option(metavar="N", min=2, help="Train and score N runs, and average them.")
        ] = None,
        demo: Annotated[
            bool, Option("--demo", help="Train a small network on a simulated copy.")
        ] = False,
        imports: Imports = None,
    ) -> None:
        settings = options.given(train_data=data, minutes=minutes, epochs=epochs, seed=seed)
        settings |= options.parse_overrides(overrides)
        if resume and out is None:
            raise SettingsError("--resume needs the RUN to continue.")
        if demo and data:
            raise SettingsError("Give either --demo or --data, not both.")
        if folds and seeds:
            raise SettingsError("Give either --folds or --seeds, not both.")
        if demo and (folds or seeds or not resume):
            from kpconv.datasets.registry import recipe_settings
            from kpconv.datasets.simulated_layouts import simulated_root

            typer.echo(f"This data is simulated: its scores say nothing about {name}.")
            length = {} if "epochs" in settings else {"minutes": 0.5}
            root = simulated_root(recipe_settings(name)["dataset"])
            settings = {**_DEMO_SETTINGS, **length, "train_data": root, **settings}
        if not (folds or seeds):
            run_training(settings, out, device, name, finetune, out if resume else None)
            return
        from kpconv.training.run_folder import new_folder_name
        from kpconv.training.series import plan_folds, plan_seeds, run_series

        series = plan_seeds(seeds, name, settings) if seeds else plan_folds(name, settings)
        out = out or new_folder_name(name)
        if runs := run_series(series, settings, out, device, name, finetune, resume):
            _score_models(runs, out=out / "test", ply=False, pool=folds, device=device)

    command.__doc__ = f"Train on {name} with its recipe: see docs/benchmarks.md."
    run_alone(command, arguments)


def score_models(arguments: Sequence[str] | None = None) -> None:
    run_alone(_score_models, arguments)


def _score_models(
    models: Annotated[
        list[Path],
        Argument(
            metavar="CHECKPOINT_OR_RUN...", help="Ours or the original's, or a folder of runs."
        ),
    ],
    data: _Data = None,
    split: Annotated[
        Literal["val", "test"] | None, Option(help="`test` labels a hidden test set, to submit.")
    ] = None,
    votes: options.TestVotes = None,
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder for each run.")] = Path(
        "results/test"
    ),
    ply: Annotated[bool, Option(help="Write predictions/ and probs/.")] = True,
    pool: Annotated[
        bool, Option("--pool", help="Pool folds that held out different parts.")
    ] = False,
    device: options.Device = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
    imports: Imports = None,
) -> None:
    """Score models on their held-out data. Runs that differ only in their seed are averaged."""
    from kpconv.report.tables import format_scores
    from kpconv.scoring.tester import check_folds, named_runs, score_model

    changes = options.parse_overrides(overrides)
    named = named_runs(models)
    if pool:
        check_folds([model for _, model in named])
    runs = []
    for name, model in named:
        runs.append(
            score_model(
                model, [data] if data else [], votes, device, changes, split, out / name, ply
            )
        )
        if not json:
            table = format_scores(runs[-1]) if runs[-1].confusion.any() else "No labels to score."
            typer.echo(f"{model}\n{table}\nFiles: {out / name}\n")
    if len(runs) > 1:
        _compare(named, runs, pool, json)
    elif json:
        print_json(runs[0].as_dict())


def _compare(models: list[tuple[str, Path]], runs: list["Scores"], pool: bool, json: bool) -> None:
    """Folds differ by design, so with `pool` all the runs are averaged."""
    from kpconv.metrics import pool_scores, spread
    from kpconv.model.loading import load_checkpoint
    from kpconv.report.comparison import difference_rows, differences, repeats
    from kpconv.report.tables import format_scores, format_spread, format_table

    names = [name for name, _ in models]
    settings = [load_checkpoint(path).config.model_dump(mode="json") for _, path in models]
    groups: list[dict[str, Any]] = [
        {"runs": [names[n] for n in group], **spread([runs[n] for n in group])}
        for group in ([range(len(runs))] if pool else repeats(settings))
    ]
    if json:
        overall = {
            key: groups[0][key] if len(groups) == 1 else None for key in ("mean", "deviation")
        }
        each = [
            {"name": name, "path": str(path), **scores.as_dict()}
            for (name, path), scores in zip(models, runs, strict=True)
        ]
        result = {"runs": each, **overall, "groups": groups}
        pooled = {"pooled": pool_scores(runs).as_dict()} if pool else {}
        print_json(result | pooled | {"differences": differences(settings)})
        return
    rows = difference_rows(names, settings)
    parts = [format_table(rows)] if rows else []
    parts += [format_spread(**group) for group in groups if len(group["runs"]) > 1]
    parts += ["Runs that differ in more than their seed are not averaged."] * (len(groups) > 1)
    typer.echo("\n\n".join(parts + ([format_scores(pool_scores(runs))] if pool else [])))


_File = Annotated[Path, Argument(metavar="FILE", help="A point cloud.")]
_Picture = Annotated[Path, Option(metavar="X.png", help="The picture to write.")]


def inspect_ply(arguments: Sequence[str] | None = None) -> None:
    def command(
        file: _File,
        png: Annotated[Path | None, Option(metavar="X.png", help="Also draw it.")] = None,
        html: Annotated[Path | None, Option(metavar="X.html", help="Also write a viewer.")] = None,
    ) -> None:
        """Print a prediction's class counts, and its IoU when the truth is in the file too."""
        inspect([str(file)])
        for out in filter(None, (png, html)):
            view([file], out)

    run_alone(command, arguments)


def plot_convergence(arguments: Sequence[str] | None = None) -> None:
    def command(runs: options.Runs, out: _Picture = Path("convergence.png")) -> None:
        """Draw the loss, the validation score and the speed of runs."""
        from kpconv.report.curves import save_convergence

        save_convergence(runs, out)
        typer.echo(f"Wrote {out}")

    run_alone(command, arguments)


def visualize_deformations(arguments: Sequence[str] | None = None) -> None:
    def command(
        model: options.Model,
        file: _File,
        at: Annotated[
            tuple[float, float, float] | None,
            Option(metavar="X Y Z", help="The place; by default the cloud's middle."),
        ] = None,
        layer: Annotated[int, Option(metavar="N", help="Of the deformable ones, from 0.")] = 0,
        out: _Picture = Path("deformation.png"),
        imports: Imports = None,
    ) -> None:
        """Draw a deformable kernel's rigid points against its shifted ones."""
        from kpconv.report.deformations import save_deformation

        typer.echo(f"{save_deformation(model, file, at, layer, out)}\nWrote {out}")

    run_alone(command, arguments)
