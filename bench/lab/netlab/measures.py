"""The record of one download, and the figures that come from it."""

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

# A shorter gap is ordinary loss recovery.
STALL_SECONDS = 0.1
# How long after a fault the data that was already past it may still arrive.
DRAIN_SECONDS = 0.1
WINDOW_SECONDS = 0.25
# From the request to migrate until the old path has closed: the join, and ten round trips
# with full queues.
MIGRATION_SECONDS = 1
# What two CUBIC flows are given to converge.
SETTLING_SECONDS = 15

Arrivals = list[tuple[float, int]]


@dataclass(frozen=True)
class Record:
    # When each piece of payload reached the application, in seconds from the first, and its size.
    arrivals: Arrivals
    # What the server sent, less the headers that every packet needs.
    sent_bytes: int
    # The most that a delay line overshot, in seconds.
    lateness: float
    # When the lab began to apply each fault.
    faults: list[float] = field(default_factory=list)
    # Those of a flow that shared the bottleneck.
    rival: Arrivals = field(default_factory=list)
    # From starting the client to the first piece.
    opening: float = 0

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


def recovery(record: Record) -> float:
    """From the first fault to the end of the stall that it caused."""
    fault, times = record.faults[0], [at for at, _ in record.arrivals]
    near = [
        (b - a, b) for a, b in itertools.pairwise(times) if a < fault + DRAIN_SECONDS and b > fault
    ]
    return max(near)[1] - fault


def worst_window(record: Record) -> float:
    """The least Mbit/s in any window that a migration touches."""
    times = [at for at, _ in record.arrivals]
    totals = list(itertools.accumulate(size for _, size in record.arrivals))
    # The worst window starts just after an arrival.
    return min(
        (totals[bisect.bisect_right(times, at + WINDOW_SECONDS) - 1] - total)
        * 8e-6
        / WINDOW_SECONDS
        for at, total in zip(times, totals, strict=True)
        if any(-WINDOW_SECONDS <= at - move <= MIGRATION_SECONDS for move in record.faults)
    )


def jain(record: Record, start: float, end: float) -> float:
    """Jain's index of the flow and its rival: 1 for equal shares, and 0.5 if one has all."""
    flows = record.arrivals, record.rival
    shares = [sum(size for at, size in arrivals if start <= at < end) for arrivals in flows]
    return sum(shares) ** 2 / (2 * sum(share**2 for share in shares))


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

# For the scenarios that name them.
RECOVERY = Measure("fault to next byte", "ms", 0, lambda r: 1e3 * recovery(r))
COMPLETION = Measure("start to last byte", "ms", 0, lambda r: 1e3 * (r.opening + r.seconds))
WORST_WINDOW = Measure("worst 250 ms", "Mbit/s", 1, worst_window)
FAIRNESS_BEFORE = Measure("before", "Jain", 2, lambda r: jain(r, r.faults[-1] - 3, r.faults[-1]))
FAIRNESS_AFTER = Measure(
    "after", "Jain", 2, lambda r: jain(r, r.faults[-1] + SETTLING_SECONDS, r.seconds)
)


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
