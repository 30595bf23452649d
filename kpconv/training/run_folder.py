"""The folder that a run writes: settings, logs and checkpoints."""

import contextlib
import datetime
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

from kpconv.errors import ModelError
from kpconv.model.checkpoint import CHECKPOINTS, CURRENT
from kpconv.model.settings_file import read_settings

SETTINGS, TRAINING_LOG, VALIDATION_LOSS = "settings.yaml", "training.txt", "val_loss.txt"
LOSS_TERMS = "loss_terms.jsonl"
TRAINING_HEADER = "epochs steps out_loss offset_loss train_accuracy time"
LOGS = (
    TRAINING_LOG,
    VALIDATION_LOSS,
    LOSS_TERMS,
    "val_IoUs.txt",
    "vote_IoUs.txt",
    "subpart_IoUs.txt",
    "val_confs.txt",
    "vote_confs.txt",
)
_PID_FILE, _LOCK = "running_PID.txt", ".lock"
_EXTRAS = ("tensorboard", "kernel_points")


def new_folder_name(prefix: str) -> Path:
    stem = f"{prefix}_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}"
    names = (Path("results", stem + "_" * count) for count in range(1000))
    return next(name for name in names if not name.exists())


def run_of(checkpoint: Path) -> Path:
    return (checkpoint if len(checkpoint.parts) > 2 else checkpoint.absolute()).parent.parent


def _has_our_log(folder: Path) -> bool:
    log = folder / TRAINING_LOG
    return log.is_file() and log.read_bytes().startswith(TRAINING_HEADER.encode())


def check_is_run(checkpoint: Path) -> None:
    """Resuming writes two folders above the checkpoint, which must be proven ours."""
    folder = run_of(checkpoint)
    is_in_place = checkpoint.absolute().parts[-2:] == (CHECKPOINTS, CURRENT)
    if not (is_in_place and _has_our_log(folder)):
        raise ModelError(
            f"{checkpoint} is not in a run's folder as {CHECKPOINTS}/{CURRENT}, so there is no run "
            f"to continue. Resume the run's own folder, or use --finetune {checkpoint}."
        )
    if (folder / SETTINGS).exists():
        read_settings(folder / SETTINGS)  # One of a later version must not be written over.


def _remains(folder: Path) -> list[Path] | None:
    """The files of a run that died before it saved, or None if anything else is there."""
    files = [file for file in folder.rglob("*") if not file.is_dir() and file.name != _LOCK]
    is_ours = _has_our_log(folder) or (folder / _PID_FILE).exists()
    for file in files:
        name = file.relative_to(folder).parts[0]
        is_unfinished = file.name.startswith(".") and file.suffix == ".partial"
        if not (is_ours and (name in (SETTINGS, _PID_FILE, *LOGS, *_EXTRAS) or is_unfinished)):
            return None
    return files


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or _remains(folder) is None):
        is_run = (folder / CHECKPOINTS / CURRENT).exists()
        other_way = f", or continue that run with `kpconv train --resume {folder}`" * is_run
        raise ModelError(f"{folder} already exists. Choose another folder{other_way}.")


class RunFolder:
    """Of several ranks only one `writes`; for the others, every change here does nothing."""

    def __init__(self, path: Path, writes: bool) -> None:
        self.path, self._writes = path, writes
        self._signalled = False

    @contextlib.contextmanager
    def held(self, is_new: bool) -> Iterator[None]:
        """Keep other processes out. A new run that fails before it saves leaves nothing."""
        if not self._writes:
            yield
            return
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        if is_new:
            check_unused(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ModelError(f"Another process is training in {self.path}.") from None
        try:
            for file in (_remains(self.path) or []) if is_new else []:
                file.unlink()
            (self.path / _PID_FILE).write_text(
                f"{os.getpid()}\nDelete this file to stop the run.\n"
            )
            yield
        finally:
            (self.path / _PID_FILE).unlink(missing_ok=True)
            lock.release()
            if is_new and not self.checkpoint(CURRENT).exists():
                for name in (SETTINGS, _LOCK, *LOGS):
                    (self.path / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    for folder in created:
                        folder.rmdir()

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C or SIGTERM asks for a stop after this step; a second Ctrl-C stops at once."""

        def ask_to_stop(number: int, frame: object) -> None:
            if self._signalled and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signalled = True

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        previous = {number: signal.signal(number, ask_to_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def ask_to_stop(self) -> None:
        self._signalled = True

    @property
    def asked_to_stop(self) -> bool:
        return self._signalled or (self._writes and not (self.path / _PID_FILE).exists())

    def checkpoint(self, name: str) -> Path:
        return self.path / CHECKPOINTS / name

    def append(self, log: str, line: str) -> None:
        if self._writes:
            with (self.path / log).open("a") as stream:
                stream.write(line + "\n")

    def log_sizes(self) -> dict[str, int]:
        logs = [self.path / name for name in LOGS]
        return {log.name: log.stat().st_size for log in logs if self._writes and log.exists()}

    def rewind_logs(self, sizes: dict[str, int]) -> None:
        """Drop the lines of steps after the checkpoint, which will be taken again."""
        for name, size in self.log_sizes().items():
            os.truncate(self.path / name, min(size, sizes.get(name, 0)))
