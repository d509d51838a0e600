"""The record of one download, and the figures that come from it."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

# A shorter gap is ordinary loss recovery.
STALL_SECONDS = 0.1


@dataclass(frozen=True)
class Record:
    # When each piece of payload reached the application, in seconds from the first, and its size.
    arrivals: list[tuple[float, int]]
    # What the server sent, less the headers that every packet needs.
    sent_bytes: int
    # The most that a delay line overshot, in seconds.
    lateness: float

    @property
    def size(self) -> int:
        return sum(size for _, size in self.arrivals)

    @property
    def seconds(self) -> float:
        return self.arrivals[-1][0]

    @property
    def gaps(self) -> list[float]:
        return [after - before for (before, _), (after, _) in itertools.pairwise(self.arrivals)]

    def goodput_over_time(self, step: float) -> list[float]:
        """Mbit/s in each whole step."""
        steps = [0.0] * (int(self.seconds / step) + 1)
        for at, size in self.arrivals:
            steps[int(at / step)] += size * 8e-6 / step
        return steps[:-1]


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    digits: int
    of: Callable[[Record], float]


GOODPUT = Measure("goodput", "Mbit/s", 1, lambda r: (r.size - r.arrivals[0][1]) * 8e-6 / r.seconds)
LONGEST_STALL = Measure("longest stall", "ms", 0, lambda r: 1e3 * max(r.gaps))
STALL_SUM = Measure(
    "stalls over 100 ms", "ms", 0, lambda r: 1e3 * sum(g for g in r.gaps if g > STALL_SECONDS)
)
# An upper bound, since it also counts frame headers, probes and the handshake.
SENT_TWICE = Measure("sent twice", "%", 1, lambda r: 100 * (r.sent_bytes / r.size - 1))
LATENESS = Measure("lab's lateness", "ms", 1, lambda r: 1e3 * r.lateness)
MEASURES = [GOODPUT, LONGEST_STALL, STALL_SUM, SENT_TWICE, LATENESS]


@dataclass(frozen=True)
class Median:
    """A median, and an interval that holds the true one with at least 95% confidence.

    Fewer than six samples allow no such interval, and give their whole range.
    """

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Median":
        ordered = sorted(samples)
        count = len(ordered)
        # The number of samples below the true median is binomial, whatever their distribution.
        tails = itertools.accumulate(math.comb(count, k) / 2**count for k in range(count))
        rank = max(sum(tail <= 0.025 for tail in tails) - 1, 0)
        return cls(statistics.median(ordered), ordered[rank], ordered[-1 - rank])

    @classmethod
    def of_ratios(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Median":
        """Of the ratios between results of the same round. Two zeros are a draw."""
        pairs = zip(ours, theirs, strict=True)
        return cls.of(a / b if b else math.inf if a else 1.0 for a, b in pairs)

    def show(self, digits: int) -> str:
        return f"{self.value:.{digits}f} ({self.low:.{digits}f}-{self.high:.{digits}f})"
