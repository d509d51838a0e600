"""Turns a scenario's records into a table, verdicts and a chart."""

import math
from operator import sub

from . import charts
from .measures import COMPLETION, Measure, Median, Record
from .scenarios import Goal, Scenario

# By flow, then by round. A round that failed is missing.
Results = dict[str, dict[int, Record]]


def table(results: Results, measures: list[Measure]) -> str:
    rows = [["", "rounds", *(f"{measure.name}, {measure.unit}" for measure in measures)]]
    for name, rounds in results.items():
        cells = [
            Median.of(map(m.of, rounds.values())).show(m.digits) if rounds else "-"
            for m in measures
        ]
        rows.append([name, str(len(rounds)), *cells])
    return columns(rows)


def columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def verdict(goal: Goal, results: Results) -> tuple[bool, str]:
    """Whether the goal is met, and a line that says so."""
    flows = [goal.flow, goal.rival] if goal.rival else [goal.flow]
    sign = " - " if goal.subtracts else " / "
    subject = f"{goal.measure.name} of {sign.join(flow.name for flow in flows)}"
    rounds = sorted(set.intersection(*(set(results[flow.name]) for flow in flows)))
    if not rounds:
        return False, f"MISSED {subject}: no round completed"
    ours, *theirs = ([goal.measure.of(results[f.name][n]) for n in rounds] for f in flows)
    if theirs and not goal.subtracts:
        median = Median.of_ratios(ours, theirs[0])
        shown = median.show(3)
    else:
        median = Median.of(map(sub, ours, theirs[0]) if theirs else ours)
        shown = f"{median.show(goal.measure.digits)} {goal.measure.unit}"
    bounds = {"at least": goal.at_least, "at most": goal.at_most}
    wanted = " and ".join(f"{word} {n:g}" for word, n in bounds.items() if math.isfinite(n))
    met = goal.at_least <= median.value <= goal.at_most
    return met, f"{'ok    ' if met else 'MISSED'} {subject}: {shown}; wanted {wanted}"


def chart(scenario: Scenario, results: Results) -> str | None:
    """Of the round in which the first flow took its median time."""
    first = next(iter(results.values()))
    if not first:
        return None
    typical = sorted(first, key=lambda number: first[number].seconds)[len(first) // 2]
    records = {name: rounds[typical] for name, rounds in results.items() if typical in rounds}
    if rival := first[typical].rival:
        records["TCP with the kernel's CUBIC, beside it"] = Record(rival, 0, 0)
    capacity = sum(shape.mbit_per_second for shape in scenario.shapes)
    return charts.goodput(scenario.title, records, scenario.faults(typical), capacity)


def by_size(title: str, results: dict[int, Results]) -> tuple[str, str]:
    """A table and a chart of each flow's time over the last flow's. No round may be missing."""
    *names, base = next(iter(results.values()))

    def times(size: int, name: str) -> list[float]:
        return [COMPLETION.of(record) for _, record in sorted(results[size][name].items())]

    ratios = {
        name: {size: Median.of_ratios(times(size, name), times(size, base)) for size in results}
        for name in names
    }
    rows = [["size", f"{base}, ms", *(f"{name} / {base}" for name in names)]]
    for size in results:
        cells = [ratios[name][size].show(3) for name in names]
        rows.append([charts.size_label(size), Median.of(times(size, base)).show(0), *cells])
    return columns(rows), charts.ratios(f"{title}: time over {base.lower()} time", ratios)
