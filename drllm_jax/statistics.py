"""Comparing two methods on the same questions."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Self

from scipy import special


@dataclasses.dataclass(frozen=True)
class Paired:
    n: int
    fixed: int  # wrong before, right after
    broken: int

    @classmethod
    def of(cls, before: Iterable[bool], after: Iterable[bool]) -> Self:
        changes = [int(new) - int(old) for old, new in zip(before, after, strict=True)]
        return cls(len(changes), changes.count(1), changes.count(-1))

    def __add__(self, other: "Paired") -> "Paired":
        return Paired(self.n + other.n, self.fixed + other.fixed, self.broken + other.broken)

    @property
    def delta(self) -> float:
        return (self.fixed - self.broken) / max(self.n, 1)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Agresti and Min's: Wald's with half a count added to each cell, so that it holds for few changes."""
        n, difference, changed = self.n + 2, self.fixed - self.broken, self.fixed + self.broken + 1
        half = float(special.ndtri((1 + level) / 2)) * math.sqrt(changed - difference**2 / n) / n
        return max(difference / n - half, -1.0), min(difference / n + half, 1.0)

    @property
    def lower_bound(self) -> float:
        """One-sided, at 95%."""
        return self.interval(0.9)[0]

    @property
    def mcnemar_p(self) -> float:
        """Exact and two-sided."""
        changed = self.fixed + self.broken
        return min(2 * float(special.bdtr(min(self.fixed, self.broken), changed, 0.5)), 1.0)

    @property
    def is_gain(self) -> bool:
        """The one-sided bound is above zero, and the exact test, which governs at small counts, agrees."""
        return self.lower_bound > 0 and self.mcnemar_p / 2 < 0.05
