"""Runs the chosen cells, several at a time, and prints the matrix."""

import argparse
import itertools
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatch
from pathlib import Path

from .cases import CASES, Case, Plan
from .cell import Outcome, Settings, run_cell
from .columns import COLUMNS, CONTROLS, Column

Outcomes = dict[tuple[str, str], Outcome]

HEADINGS = {
    "client": "Ebbtide as client",
    "server": "Ebbtide as server",
    "both": "Ebbtide as both",
    "control": "Each peer with itself",
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="interop/run",
        description="Runs Ebbtide against other QUIC stacks on loopback.",
        epilog=f"Cases: {', '.join(case.name for case in CASES)}. "
        f"Columns: {', '.join(column.name for column in COLUMNS)}.",
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a name or glob pattern (default: all)")
    add("-c", "--column", action="append", help="a column, role or peer, as in server:quinn")
    add("--controls", action="store_true", help="run each peer against itself instead")
    add("--seed", type=int, default=0, help="chooses the files and faults (default: 0)")
    # Cases mostly wait for the relay's slow link.
    add("-j", "--jobs", type=int, default=4 * (os.cpu_count() or 1), help="cells to run at once")
    add("--keep", action="store_true", help="keep the logs of cells that pass, too")
    add("-v", "--verbose", action="store_true", help="report each cell as it ends")
    add("--binaries", type=Path, required=True, help=argparse.SUPPRESS)
    add("--logs", type=Path, required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


def choose(options: argparse.Namespace) -> tuple[list[Case], list[Column]]:
    def names(column: Column) -> tuple[str, ...]:
        return column.name, column.group, column.label

    columns = CONTROLS if options.controls else COLUMNS
    patterns, wanted = options.cases or ["*"], options.column or []
    unknown = [p for p in patterns if not any(fnmatch(case.name, p) for case in CASES)]
    unknown += [name for name in wanted if not any(name in names(c) for c in columns)]
    if unknown:
        sys.exit(f"Nothing is called {', '.join(unknown)}: see interop/run --help.")
    return (
        [case for case in CASES if any(fnmatch(case.name, p) for p in patterns)],
        [column for column in columns if not wanted or set(wanted) & set(names(column))],
    )


def run(cases: list[Case], columns: list[Column], options: argparse.Namespace) -> Outcomes:
    settings = Settings(
        options.binaries.resolve(), options.logs.resolve(), options.seed, options.keep
    )
    cells = [(case, column) for column in columns for case in cases if column.supports(case)]
    # The slowest start first, so that none is left to run alone at the end.
    cells.sort(key=lambda cell: (cell[0].plan is not Plan.SEPARATE, -cell[0].network.delay))
    outcomes = {}
    pool = ProcessPoolExecutor(options.jobs)
    try:
        pending = {pool.submit(run_cell, *cell, settings): cell for cell in cells}
        for future in as_completed(pending):
            case, column = pending[future]
            *earlier, outcome = future.result()
            outcomes[case.name, column.name] = outcome
            for tried in earlier:
                print(f"RETRY {case.name} {column.name}: {tried.problem}\n     see {tried.folder}")
            title = f"{case.name} {column.name} ({outcome.seconds:.1f} s)"
            if outcome.problem:
                print(f"FAIL {title}: {outcome.problem}\n     see {outcome.folder}", flush=True)
            elif options.verbose:
                print(f"ok   {title}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return outcomes


def table(cases: list[Case], columns: list[Column], outcomes: Outcomes) -> str:
    def mark(case: Case, column: Column) -> str:
        outcome = outcomes.get((case.name, column.name))
        return "-" if outcome is None else "FAIL" if outcome.problem else "ok"

    # Built as vertical strips: the names, then one strip for each group of columns.
    strips = [["", "", *(case.name for case in cases)]]
    for group, members in itertools.groupby(columns, lambda column: column.group):
        cells = [[c.label, *(mark(case, c) for case in cases)] for c in members]
        strips.append([HEADINGS[group], *side_by_side(cells, " ")])
    return "\n".join(line.rstrip() for line in side_by_side(strips, " | "))


def side_by_side(strips: list[list[str]], separator: str) -> list[str]:
    padded = [[text.ljust(max(map(len, strip))) for text in strip] for strip in strips]
    return [separator.join(row) for row in zip(*padded, strict=True)]


def main() -> int:
    options = parse_options()
    cases, columns = choose(options)
    outcomes = run(cases, columns, options)
    failed = sum(outcome.problem is not None for outcome in outcomes.values())
    print(f"\n{table(cases, columns, outcomes)}\n")
    print(f"{len(outcomes) - failed} passed, {failed} failed")
    return 1 if failed or not outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
