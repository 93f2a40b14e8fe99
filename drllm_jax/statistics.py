"""Comparing two methods on the same questions. `delta` is a fraction, and above zero where the second is better."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from scipy import optimize, special

RISK = 0.05  # of a false claim


@dataclasses.dataclass(frozen=True)
class Paired:
    """A change in accuracy."""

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

    def lower_bound(self, risk: float = RISK) -> float:
        """One-sided, from Tango's score test. Unlike Wald's, it allows for rare losses that the sample missed."""
        if self.broken == self.n:
            return -1.0
        n, z = self.n, -float(special.ndtri(risk))

        def excess(delta: float) -> float:
            # The likeliest share of broken answers, were the change `delta`, is a quadratic's root.
            b = (2 * n - self.fixed + self.broken) * delta - self.fixed - self.broken
            broken = (math.sqrt(max(b**2 + 8 * n * self.broken * delta * (1 - delta), 0)) - b) / (4 * n)
            return n * (self.delta - delta) - z * math.sqrt(max(n * (2 * broken + delta * (1 - delta)), 0))

        return float(optimize.brentq(excess, -1, self.delta - 1e-9))

    @property
    def mcnemar_p(self) -> float:
        """Exact and two-sided."""
        changed = self.fixed + self.broken
        return min(2 * float(special.bdtr(min(self.fixed, self.broken), changed, 0.5)), 1.0)

    def shows_gain(self, risk: float = RISK) -> bool:
        """The bound is above zero, and the exact test, which governs at small counts, agrees."""
        return self.lower_bound(risk) > 0 and self.mcnemar_p / 2 < risk


@dataclasses.dataclass(frozen=True)
class PairedText:
    """A fall in perplexity, as a share of the first method's. A passage is one observation, however long."""

    n: int
    nats: float  # the gain in log-probability for each token
    error: float  # its standard error

    @classmethod
    def of(cls, before: Sequence[float], after: Sequence[float], tokens: Sequence[int]) -> Self:
        """From each passage's summed log-probabilities, and its length."""
        gains, lengths, n = np.subtract(after, before), np.asarray(tokens), len(tokens)
        nats = gains.sum() / lengths.sum()
        squares = np.sum((gains - nats * lengths) ** 2)
        return cls(n, float(nats), math.sqrt(squares * n / (n - 1)) / int(lengths.sum()) if n > 1 else math.inf)

    @property
    def delta(self) -> float:
        return _fall(self.nats)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        margin = self._margin((1 - level) / 2)
        return _fall(self.nats - margin), _fall(self.nats + margin)

    def lower_bound(self, risk: float = RISK) -> float:
        return _fall(self.nats - self._margin(risk))

    def shows_gain(self, risk: float = RISK) -> bool:
        return self.lower_bound(risk) > 0

    def _margin(self, risk: float) -> float:
        """Student's."""
        return -float(special.stdtrit(max(self.n - 1, 1), risk)) * self.error


def _fall(nats: float) -> float:
    # The cap keeps a ruined model's figures finite, as JSON needs.
    return -math.expm1(min(-nats, 30.0))


def spread[Item](items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced, so that every part of a sorted list has its share."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def beats_chance(correct: int, chances: Sequence[float]) -> bool:
    """Whether so many right answers are clearly more than guesses with these chances would get."""
    p = np.asarray(chances, float)
    return bool(correct > p.sum() - special.ndtri(RISK) * np.sqrt(np.sum(p * (1 - p))))
