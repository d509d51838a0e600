"""Runs the chosen scenarios in interleaved rounds, and reports on each."""

import argparse
import json
import random
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from . import report
from .host import LabError, run
from .scenarios import SCENARIOS, Scenario
from .trial import Trial

# With the Debian package of each.
PROGRAMS = {"cc": "gcc", "ip": "iproute2", "tc": "iproute2", "nft": "nftables"}
TARGET = Path(__file__).parents[3] / "target"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/lab/run",
        description="Times downloads over shaped and failing paths, in network namespaces.",
        epilog="scenarios:\n" + "\n".join(f"  {s.name:17}{s.title}" for s in SCENARIOS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="+", metavar="SCENARIO", choices=[s.name for s in SCENARIOS])
    add("--ebbtide", type=Path, default=TARGET / "release/ebbtide", help="the binary to measure")
    add("--rounds", type=positive, default=15, help="downloads by each flow (default: 15)")
    add("-j", "--jobs", type=positive, default=1, help="downloads to run at once (default: 1)")
    add("--flow", action="append", help="run only the flow of this name; repeatable")
    add("--out", type=Path, default=TARGET / "lab", help="the folder for charts, figures and logs")
    return parser.parse_args()


def narrowed(scenario: Scenario, names: list[str] | None) -> Scenario:
    flows = [flow for flow in scenario.flows if not names or flow.name in names]
    if not flows:
        raise LabError(f"{scenario.name} has the flows {[flow.name for flow in scenario.flows]}")
    goals = [goal for goal in scenario.goals if goal.flow in flows and goal.rival in [None, *flows]]
    return replace(scenario, flows=flows, goals=goals)


def measure(scenario: Scenario, options: argparse.Namespace, work: Path) -> report.Results:
    file = work / scenario.name / "payload"
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(random.Random(0).randbytes(scenario.size))
    names = [flow.name for flow in scenario.flows]
    setting = options.ebbtide.resolve(), work / "delay", file, scenario.time_limit
    # Each round starts with another flow.
    trials = [
        Trial(scenario.name, names[(number + turn) % len(names)], number, *setting)
        for number in range(options.rounds)
        for turn in range(len(names))
    ]
    results: report.Results = {name: {} for name in names}
    with ThreadPoolExecutor(options.jobs) as pool:
        for trial, (outcome, output) in zip(trials, pool.map(Trial.run, trials), strict=True):
            size = scenario.size if scenario.smaller_sizes else ""
            slug = re.sub(r"\W+", "-", f"{scenario.name} {size} {trial.flow} {trial.round}".lower())
            log = options.out / "logs" / f"{slug}.log"
            log.write_text(output)
            if isinstance(outcome, LabError):
                print(f"FAILED {trial.flow}, round {trial.round}: {outcome}; see {log}", flush=True)
            else:
                results[trial.flow][trial.round] = outcome
    return results


def play(scenario: Scenario, options: argparse.Namespace, work: Path) -> bool:
    """Whether every download completed and every goal was met."""
    print(f"\n{scenario.name}: {scenario.title} ({scenario.size / 1e6:g} MB)", flush=True)
    results = measure(scenario, options, work)
    verdicts = [report.verdict(goal, results) for goal in scenario.goals]
    print(report.table(results, scenario.measures), *(line for _, line in verdicts), sep="\n")

    figures = {
        name: {n: {m.name: m.of(record) for m in scenario.measures} for n, record in rounds.items()}
        for name, rounds in results.items()
    }
    stem = options.out / f"lab-{scenario.name}"
    stem.with_suffix(".json").write_text(json.dumps({"version": 1, "flows": figures}, indent=1))
    if chart := report.chart(scenario, results):
        stem.with_suffix(".svg").write_text(chart)
        print(f"chart: {stem.with_suffix('.svg')}", flush=True)
    by_size = {
        size: measure(replace(scenario, size=size), options, work)
        for size in scenario.smaller_sizes
    } | {scenario.size: results}
    runs = [rounds for each in by_size.values() for rounds in each.values()]
    complete = all(len(rounds) == options.rounds for rounds in runs)
    if complete and scenario.smaller_sizes and len(results) > 1:
        table, chart = report.by_size(scenario.title, by_size)
        (options.out / f"{stem.name}-sizes.svg").write_text(chart)
        print(table, f"chart: {stem}-sizes.svg", sep="\n", flush=True)
    return complete and all(met for met, _ in verdicts)


def main() -> int:
    # Dying at once is the clean way out: every trial dies with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    options = parse_options()
    by_name = {scenario.name: scenario for scenario in SCENARIOS}
    chosen = [narrowed(by_name[name], options.flow) for name in options.scenarios]
    if missing := {package for name, package in PROGRAMS.items() if not shutil.which(name)}:
        raise LabError(f"the lab needs {', '.join(sorted(missing))}; install that first")
    if not options.ebbtide.is_file():
        raise LabError(f"{options.ebbtide} is missing; build it, or name another with --ebbtide")
    (options.out / "logs").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir="/run") as folder:
        work = Path(folder)
        run(["cc", "-O2", "-o", work / "delay", Path(__file__).with_name("delay.c")])
        passed = [play(scenario, options, work) for scenario in chosen]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LabError as error:
        sys.exit(str(error))
