"""This process's place among those that torchrun or Slurm started."""

import os
from collections.abc import Sequence
from pathlib import Path

from kpconv.errors import SettingsError


def choose_shard(text: str | None, paths: Sequence[Path] = ()) -> tuple[int, int]:
    """From I/N, or else from torchrun, or from Slurm's array and ranks. I counts from 0."""
    env = os.environ
    # An array's task that names a single file has been given its share already.
    if text is None and len(paths) == 1 and paths[0].is_file() and "SLURM_ARRAY_TASK_ID" in env:
        return 0, 1
    if text is None and "RANK" in env and "WORLD_SIZE" in env:
        text = f"{env['RANK']}/{env['WORLD_SIZE']}"
    if text is None:
        return _slurm_shard()
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise SettingsError(f"--shard needs the form I/N, with I from 0 to N - 1, got {text!r}.")
    return int(index), int(count)


def _slurm_shard() -> tuple[int, int]:
    def number(name: str, default: int) -> int:
        return int(os.environ.get(f"SLURM_{name}", default))

    first, step = number("ARRAY_TASK_MIN", 0), number("ARRAY_TASK_STEP", 1)
    task, tasks = (number("ARRAY_TASK_ID", first) - first) // step, number("ARRAY_TASK_COUNT", 1)
    if task >= tasks or number("ARRAY_TASK_MAX", first) > first + step * (tasks - 1):
        raise SettingsError(
            "This Slurm array has gaps, so its tasks cannot divide the files among themselves. "
            "Use a range such as --array=0-9, or give each task its --shard I/N."
        )
    ranks = number("STEP_NUM_TASKS", 1)  # Only srun sets it; a batch script alone is one process.
    return task * ranks + number("PROCID", 0) % ranks, tasks * ranks
