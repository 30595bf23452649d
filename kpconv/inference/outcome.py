"""What came of a run over a folder."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Outcome:
    """Each input is known by its output."""

    folder: Path
    written: set[Path] = field(default_factory=set)
    done: set[Path] = field(default_factory=set)  # by an earlier run
    remade: set[Path] = field(default_factory=set)  # of those: from the classes that they hold
    left_alone: set[Path] = field(default_factory=set)
    others: int = 0  # the inputs that fall to other processes

    def summary(self, verb: str) -> str:
        remade = self.remade - self.written
        done, kept = self.done - remade - self.left_alone, self.left_alone - remade
        parts = [f"{len(self.written)} {verb}", f"{len(done)} already done"]
        parts += [f"{len(remade)} remade from their classes"] * bool(remade)
        parts += [f"{len(kept)} left alone, as they may hold edits"] * bool(kept)
        left = f"; {self.others} left to other processes" if self.others else ""
        return f"In {self.folder}: {', '.join(parts)}{left}"
