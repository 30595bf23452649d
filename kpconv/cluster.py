"""This process's place among those that torchrun or Slurm started.

A shell hands its variables to all that it runs, so a rank's number alone proves nothing.
"""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kpconv.errors import SettingsError

_TIME_TO_START = datetime.timedelta(seconds=60)
_TIME_TO_FINISH = datetime.timedelta(days=20)  # torchrun itself ends the job if a rank dies.


class Place(NamedTuple):
    """Which of several processes this is, counting from 0."""

    rank: int
    ranks: int

    def within(self, outer: "Place") -> "Place":
        """The place among all, where each of the outer processes has started a group like this."""
        return Place(outer.rank * self.ranks + self.rank, outer.ranks * self.ranks)


ALONE = Place(0, 1)


def torchrun_place() -> Place:
    """Alone, unless torchrun started this process."""
    return _place("RANK", "WORLD_SIZE") if os.environ.get("TORCHELASTIC_RUN_ID") else ALONE


def local_rank() -> int | None:
    """This rank's number on its own machine, or None for a process that is no rank."""
    if torchrun_place() != ALONE:
        return _number("LOCAL_RANK")
    return _number("SLURM_LOCALID") if _srun_place() != ALONE else None


def choose_shard(text: str | None, paths: Sequence[Path] = ()) -> tuple[int, int]:
    """This process's share of `paths`: from I/N, or else from its place. I counts from 0."""
    if text is not None:
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
            raise SettingsError(
                f"--shard needs the form I/N, with I from 0 to N - 1, got {text!r}."
            )
        return int(index), int(count)
    place = torchrun_place()
    if len(paths) == 1 and paths[0].is_file():  # Slurm's task has been given its share already.
        return place
    # A torchrun on several machines has counted srun's tasks among its ranks.
    if place == ALONE or _number("LOCAL_WORLD_SIZE") == place.ranks:
        place = place.within(_srun_place())
    return place.within(_array_place())


@contextlib.contextmanager
def finishing_together() -> Iterator[None]:
    """Hold each of torchrun's ranks until all are done, since it kills the rest when one fails."""
    rank, ranks = torchrun_place()
    if ranks == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        yield
        return
    from torch import distributed

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = distributed.TCPStore(*address, timeout=_TIME_TO_START)
    # A script or a restart may run several commands on the one store.
    turn = store.add(f"kpconv/commands/{rank}", 1)
    started = [f"kpconv/{turn}/started/{number}" for number in range(ranks)]
    finished = [f"kpconv/{turn}/finished/{number}" for number in range(ranks)]
    store.set(started[rank], "")
    try:
        yield
    finally:
        # Ranks that never start the command, or a launcher that has gone, leave none to wait for.
        with contextlib.suppress(distributed.DistError):
            store.set(finished[rank], "")
            store.wait(started, _TIME_TO_START)
            store.wait(finished, _TIME_TO_FINISH)


def _srun_place() -> Place:
    """Only srun sets the step's size; a batch script alone is one process."""
    # `srun --pty` gives a terminal to its first task only, so what is typed there runs once. The
    # tasks of an srun that is typed there inherit the terminal's port, but each has its own pid.
    is_typed = os.environ.get("SLURM_PTY_PORT") and _number("SLURM_TASK_PID") != os.getpid()
    return ALONE if is_typed else _place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


def _array_place() -> Place:
    if (task := _number("SLURM_ARRAY_TASK_ID")) is None:
        return ALONE
    first, last = _number("SLURM_ARRAY_TASK_MIN") or 0, _number("SLURM_ARRAY_TASK_MAX") or task
    step, count = _number("SLURM_ARRAY_TASK_STEP") or 1, _number("SLURM_ARRAY_TASK_COUNT") or 1
    tasks = range(first, first + step * count, step)
    if task not in tasks or last not in tasks:
        raise SettingsError(
            "This Slurm array has gaps, so its tasks cannot divide the files among themselves. "
            "Use a range such as --array=0-9, or give each task its --shard I/N."
        )
    return Place(tasks.index(task), count)


def _place(rank_name: str, count_name: str) -> Place:
    rank, count = _number(rank_name), _number(count_name)
    return ALONE if rank is None or count is None or rank >= count else Place(rank, count)


def _number(name: str) -> int | None:
    """None for a variable that is unset or empty, as a container or a script often leaves it."""
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise SettingsError(
            f"The environment variable {name} must be a whole number, not {text!r}. Unset it."
        )
    return int(text) if text else None
