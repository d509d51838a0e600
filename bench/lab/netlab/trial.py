"""One download by one flow, on a network of its own.

A trial is the first process of a new PID namespace, with private mounts. However it ends, the
kernel ends all that it started, and its networks go with them.
"""

import os
import pickle
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

from .faults import Fault
from .flows import PORT, Stage
from .host import Command, LabError, run
from .measures import Arrivals, Record
from .scenarios import SCENARIOS
from .topology import Network

SANDBOX = "setpriv --pdeathsig KILL unshare --net --pid --mount-proc --kill-child"
# What building the network and starting the ends may take, beyond the scenario's limit.
SET_UP_SECONDS = 60
SCRATCH = Path("/run/trial")
NAMESPACES = Path("/run/netns")


@dataclass(frozen=True)
class Trial:
    scenario: str
    flow: str
    round: int
    ebbtide: Path
    delay_program: Path
    file: Path
    time_limit: float

    def run(self) -> tuple[Record | LabError, str]:
        """The outcome, and what the ends printed."""
        try:
            done = subprocess.run(
                [*SANDBOX.split(), sys.executable, "-m", "netlab.trial"],
                input=pickle.dumps(vars(self)),
                capture_output=True,
                timeout=self.time_limit + SET_UP_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired as late:
            return LabError("the trial hung"), (late.stderr or b"").decode(errors="replace")
        outcome = pickle.loads(done.stdout) if done.stdout else LabError("the trial crashed")
        return outcome, done.stderr.decode(errors="replace")


def perform(trial: Trial) -> Record:
    for folder in (SCRATCH, NAMESPACES):
        folder.mkdir(exist_ok=True)
        run(["mount", "-t", "tmpfs", "trial", folder])
    scenario = next(s for s in SCENARIOS if s.name == trial.scenario)
    flow = next(f for f in scenario.flows if f.name == trial.flow)
    expected = trial.file.read_bytes()
    network = scenario.topology(scenario.shapes, trial.delay_program)
    stage = Stage(network, trial.ebbtide, trial.file, SCRATCH, sys.stderr.buffer)
    client, launched = flow.start(stage), time.monotonic()

    began, ended = Event(), Event()
    rival: Arrivals = []
    if scenario.rival_from is not None:
        Thread(target=compete, args=(stage, scenario.rival_from, began, rival), daemon=True).start()
    with ThreadPoolExecutor(1) as pool:
        injected = pool.submit(inject, scenario.faults(trial.round), network, began, ended)
        try:
            arrivals = receive(client, expected, trial.time_limit, began)
        finally:
            ended.set()
            began.set()
        faults = injected.result()

    packets, sent = network.server.transmitted()
    zero = arrivals[0][0]
    return Record(
        [(at - zero, size) for at, size in arrivals],
        sent - packets * flow.header_bytes,
        network.stop(),
        [at - zero for at in faults],
        [(at - zero, size) for at, size in rival if at < arrivals[-1][0]],
        zero - launched,
    )


def compete(stage: Stage, delay: float, began: Event, arrivals: Arrivals) -> None:
    """Runs another download over the first path, for as long as the trial lasts."""
    end: Command = [sys.executable, "-S", Path(__file__).with_name("rival_end.py"), str(PORT + 1)]
    stage.serve([*end, "serve"])
    began.wait()
    time.sleep(delay)
    network = stage.network
    lines = network.client.start([*end, "get", network.paths[0].server_ip], stage.log).stdout
    for line in lines or []:
        arrivals.append((time.monotonic(), int(line)))


def inject(faults: list[Fault], network: Network, began: Event, ended: Event) -> list[float]:
    """Returns when it began to apply each."""
    began.wait()
    start, times = time.monotonic(), []
    for fault in faults:
        if ended.wait(start + fault.at - time.monotonic()):
            break
        times.append(time.monotonic())
        fault.apply(network)
        print(f"lab: {fault.label} at {time.monotonic() - start:.3f} s", file=sys.stderr)
    return times


def receive(
    client: subprocess.Popen[bytes], expected: bytes, time_limit: float, began: Event
) -> Arrivals:
    """Reads the client's output to its end, checking each byte and noting when it came."""
    assert client.stdout
    pipe, deadline = client.stdout.fileno(), time.monotonic() + time_limit
    arrivals, received = [], 0
    while select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
        chunk = os.read(pipe, 1 << 16)
        if not chunk:
            break
        arrivals.append((time.monotonic(), len(chunk)))
        began.set()
        if not expected.startswith(chunk, received):
            raise LabError(f"wrong bytes within {len(chunk)} of offset {received}")
        received += len(chunk)
    else:
        raise LabError(f"{received} of {len(expected)} bytes after {time_limit:g} s")
    if client.wait() or received < len(expected):
        raise LabError(f"exit status {client.returncode} after {received} of {len(expected)} bytes")
    return arrivals


def main() -> None:
    outcome: Record | LabError
    try:
        outcome = perform(Trial(**pickle.load(sys.stdin.buffer)))
    except LabError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)


if __name__ == "__main__":
    main()
