"""Runs one case between one client and one server, and judges it."""

import os
import random
import shutil
import signal
import socket
import string
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from . import checks
from .capture import write_pcap
from .cases import Case
from .checks import CheckError, Evidence, require
from .columns import Column
from .frames import MalformedError
from .identity import make_identity
from .keys import read_secrets
from .relay import Address, Network, Relay, Side
from .stacks import Command, Stage
from .trace import Trace

# Far beyond what any case needs, yet below the endpoints' own timeouts, so a stall looks like one.
TIME_LIMIT = 55.0
# Counted apart, since starting Python or a browser is what a loaded machine slows most.
START_LIMIT = 120.0
# Only for failures that the peers are known to cause by themselves: see SuspectPeerError.
ATTEMPTS_WITH_A_PEER = 3
POLL_INTERVAL = 0.02
# Ten times what any case needs. A stack that spins must not fill the memory and the disk.
DATAGRAM_LIMIT = 100_000


@dataclass(frozen=True)
class Settings:
    binaries: Path
    logs: Path
    seed: int
    keep: bool


@dataclass(frozen=True)
class Outcome:
    problem: str | None
    suspect_peer: bool
    seconds: float
    folder: Path


class SuspectPeerError(CheckError):
    """A stall on a faulty network, or wrong bytes out of a quiceh client that got duplicates."""


def ports_in_use() -> set[int]:
    tables = (Path("/proc/net", name).read_text().splitlines()[1:] for name in ("udp", "udp6"))
    return {int(line.split()[1][-4:], 16) for table in tables for line in table}


def server_addresses(host: str) -> tuple[Address, Address]:
    """Two free ports. They lie below the ephemeral range and differ for each worker process."""
    port = 10_000 + 2 * (os.getpid() % 10_000)
    while True:
        with suppress(OSError), ExitStack() as probes:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            for candidate in (port, port + 1):
                probes.enter_context(socket.socket(family, socket.SOCK_DGRAM)).bind(
                    (host, candidate)
                )
            return (host, port), (host, port + 1)
        port += 202


def make_files(case: Case, root: Path, rng: random.Random) -> dict[str, bytes]:
    root.mkdir()
    files = {}
    for size in case.sizes:
        name = "".join(rng.choices(string.ascii_lowercase, k=case.name_length))
        files[name] = rng.randbytes(size)
        (root / name).write_bytes(files[name])
    return files


@contextmanager
def started(command: Command, stage: Stage, side: Side) -> Iterator[subprocess.Popen[bytes]]:
    """A process that is killed, with its children, on leaving the block."""
    environment = os.environ | {
        "SSLKEYLOGFILE": str(stage.folder / f"{side.value}.keys"),
        "RUST_LIB_BACKTRACE": "0",
    }
    with (stage.folder / f"{side.value}.log").open("ab") as log:
        process = subprocess.Popen(
            command,
            cwd=stage.downloads,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def last_words(stage: Stage, side: Side) -> str:
    lines = (stage.folder / f"{side.value}.log").read_text(errors="replace").splitlines()
    return repr(" ".join(line.strip() for line in lines[-4:])[-300:])


def play(column: Column, stage: Stage, relay: Relay) -> None:
    """Starts the server, then relays until every client has exited."""
    stacks = column.stacks(stage.case)
    http3 = stage.case.http3 or any(stack.only_http3 for stack in stacks.values())
    began = time.monotonic()
    if stage.case.preferred_address:
        relay.shadow(stage.preferred, stacks[Side.SERVER].behind_preferred(stage))

    with started(stacks[Side.SERVER].server(stage, http3=http3), stage, Side.SERVER) as server:

        def relay_for_a_moment() -> None:
            until = time.monotonic() + POLL_INTERVAL
            while (left := until - time.monotonic()) > 0:
                relay.step(left)
            if server.poll() is not None:
                raise CheckError(f"the server died: {last_words(stage, Side.SERVER)}")
            require(len(relay.record) < DATAGRAM_LIMIT, "a flood of datagrams")
            if not relay.record:
                require(until - began < START_LIMIT, f"no datagram after {START_LIMIT:.0f} s")
            elif until - began > relay.record[0].sent + TIME_LIMIT:
                failure = CheckError if stage.case.network == Network() else SuspectPeerError
                raise failure(f"not finished after {TIME_LIMIT:.0f} s")

        while stage.server[1] not in ports_in_use():
            relay_for_a_moment()
        for commands in stacks[Side.CLIENT].client(stage, http3=http3):
            with ExitStack() as running:
                clients = [running.enter_context(started(c, stage, Side.CLIENT)) for c in commands]
                while any(client.poll() is None for client in clients):
                    relay_for_a_moment()
                relay_for_a_moment()
                if any(client.returncode for client in clients):
                    raise CheckError(f"the client failed: {last_words(stage, Side.CLIENT)}")


def judge(case: Case, column: Column, stage: Stage, evidence: Evidence) -> None:
    if "quiceh" in (column.client.name, column.server.name):
        checks.strict_reverso(evidence)
    if case.browse is None:
        for name, contents in evidence.files.items():
            copy = stage.downloads / name
            require(copy.exists(), f"{name} was not downloaded")
            if copy.read_bytes() != contents:
                known = column.client.name == "quiceh" and checks.client_got_duplicates(evidence)
                failure = SuspectPeerError if known else CheckError
                raise failure(f"{name} differs from the original")
    checks.handshakes(evidence, case.connections)
    case.check(evidence)


def run_cell(case: Case, column: Column, settings: Settings) -> list[Outcome]:
    """The outcome of each attempt. The last one counts."""
    allowed = 1 if column.own else ATTEMPTS_WITH_A_PEER
    outcomes = [attempt(case, column, settings, 1)]
    while outcomes[-1].suspect_peer and len(outcomes) < allowed:
        outcomes.append(attempt(case, column, settings, len(outcomes) + 1))
    return outcomes


def attempt(case: Case, column: Column, settings: Settings, number: int) -> Outcome:
    began = time.monotonic()
    folder = settings.logs / f"{case.name}.{column.group}.{column.label}.{number}"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "downloads").mkdir(parents=True)
    seed = f"{settings.seed} {case.name} {column.name} {number}"
    files = make_files(case, folder / "www", random.Random(seed))
    identity = make_identity(folder, case.certificate_padding)
    versions, version = column.versions(case)
    server, preferred = server_addresses(case.host)

    problems: list[Exception] = []
    with closing(Relay(server, case.network, seed)) as relay:
        stage = Stage(
            case,
            settings.binaries,
            folder,
            identity,
            list(files),
            server,
            preferred,
            relay.address,
            relay.second_address,
            versions,
        )
        try:
            play(column, stage, relay)
        except (CheckError, OSError) as error:
            problems.append(error)

    trace = Trace(relay.record, read_secrets(folder.glob("*.keys")))
    ours = tuple(side for side, stack in column.stacks(case).items() if stack.ours)
    evidence = Evidence(trace, version, ours, files, folder)
    try:
        checks.no_errors(evidence)
        if not problems:
            judge(case, column, stage, evidence)
    except CheckError as error:
        problems.append(error)
    except (LookupError, MalformedError, ValueError, subprocess.CalledProcessError) as error:
        problems.append(CheckError(f"the packets lack what the check looks for: {error!r}"))

    if problems or settings.keep:
        (folder / "packets.txt").write_text("\n".join(trace.lines()) + "\n")
        write_pcap(folder / "capture.pcap", relay.record)
    else:
        shutil.rmtree(folder)
    suspect_peer = len(problems) == 1 and isinstance(problems[0], SuspectPeerError)
    return Outcome(
        "; ".join(map(str, problems)) or None, suspect_peer, time.monotonic() - began, folder
    )
