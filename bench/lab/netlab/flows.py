"""The contenders. Each downloads the same file to its stdout, where the lab times it."""

import json
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .host import Command, LabError, run
from .topology import Network

PORT = 4433
ETHERNET_AND_IP = 14 + 20
TCP_WITH_TIMESTAMPS = 20 + 12
CONTROLLERS = Path(__file__).parents[3] / "crates/ebbtide/ebpf"


@dataclass(frozen=True)
class Stage:
    """All that a flow needs to play its part."""

    network: Network
    ebbtide: Path
    file: Path
    # For the trial's own files.
    scratch: Path
    log: IO[bytes]

    def serve(self, command: Command) -> str:
        """Starts a server, and returns the line by which it says that it listens."""
        server = self.network.server.start(command, self.log)
        assert server.stdout
        line = server.stdout.readline().decode()
        if not line:
            raise LabError("the server did not start")
        return line


@dataclass(frozen=True)
class Flow(ABC):
    name: str

    @property
    @abstractmethod
    def header_bytes(self) -> int:
        """The least that a packet of data spends on anything else."""

    @abstractmethod
    def start(self, stage: Stage) -> subprocess.Popen[bytes]:
        """Starts both ends, and returns the client."""


@dataclass(frozen=True)
class Ebbtide(Flow):
    """`ebbtide serve` on every address of the server, and `ebbtide get`."""

    # How many of the client's interfaces to name; by default all. With 0, the system chooses.
    paths: int | None = None
    server_flags: tuple[str, ...] = ()
    client_flags: tuple[str, ...] = ()
    # Whether all paths but the first are backups.
    standby: bool = False

    @property
    def header_bytes(self) -> int:
        # UDP; flags, connection ID and packet number; the tag.
        return ETHERNET_AND_IP + 8 + (1 + 8 + 1) + 16

    def start(self, stage: Stage) -> subprocess.Popen[bytes]:
        paths = stage.network.paths[: self.paths or None]
        serve: Command = ["env", f"XDG_DATA_HOME={stage.scratch}", stage.ebbtide, "serve"]
        serve += [stage.file.parent, "--public", "--json", *self.server_flags]
        serve += [f"--listen={ip}:{PORT}" for ip in dict.fromkeys(p.server_ip for p in paths)]
        ready = json.loads(stage.serve(serve))
        if not ready["ok"]:
            raise LabError(ready["error"]["message"])

        url = f"https://{paths[0].server_ip}:{PORT}/{stage.file.name}"
        get: Command = [stage.ebbtide, "get", url, "--pin", ready["pin"], "-v", "-o", "-"]
        suffix = ",backup" if self.standby else ""
        named = enumerate(paths[: self.paths])
        get += [f"--path={path.interface}{suffix if n else ''}" for n, path in named]
        return stage.network.client.start([*get, *self.client_flags], stage.log)


@dataclass(frozen=True)
class Tcpls(Ebbtide):
    """The same over TCPLS, with the paper's user timeout."""

    client_flags: tuple[str, ...] = ("--transport=tcpls", "--user-timeout=0.25")

    @property
    def header_bytes(self) -> int:
        return ETHERNET_AND_IP + TCP_WITH_TIMESTAMPS


@dataclass(frozen=True)
class Scripted(Flow):
    """The library's example `scripted`, for what the tool has no flag for."""

    # The server's controller at the start.
    congestion: str = "cubic"
    # When the client migrates, and to which path.
    moves: tuple[tuple[float, int], ...] = ()
    # When it sends the server a congestion controller, and that one's source.
    controllers: tuple[tuple[float, Path], ...] = ()

    @property
    def header_bytes(self) -> int:
        return ETHERNET_AND_IP + TCP_WITH_TIMESTAMPS

    def start(self, stage: Stage) -> subprocess.Popen[bytes]:
        program, certificate = stage.ebbtide.parent / "examples/scripted", stage.scratch / "der"
        if not program.is_file():
            raise LabError(f"{program} is missing; docs/lab.md says how to build it")
        addresses = [f"{path.server_ip}:{PORT}" for path in stage.network.paths]
        steps, objects = [f"{at}={addresses[path - 1]}" for at, path in self.moves], []
        for at, source in self.controllers:
            objects.append(stage.scratch / f"{source.stem}.o")
            flags = ["-O2", "-g", "-target", "bpf", f"-I{CONTROLLERS}"]
            run(["clang", *flags, "-c", source, "-o", objects[-1]])
            steps.append(f"{at}={objects[-1]}")
        serve: Command = [program, "serve", f"0.0.0.0:{PORT}", certificate, stage.file]
        stage.serve([*serve, self.congestion, *objects])
        get: Command = [program, "get", addresses[0], certificate, *steps]
        return stage.network.client.start(get, stage.log)


@dataclass(frozen=True)
class Mptcp(Flow):
    """The kernel's Multipath TCP, with one subflow on each path, and without TLS."""

    congestion: str = "cubic"
    standby: bool = False

    @property
    def header_bytes(self) -> int:
        # TCP, its timestamps, and the data sequence signal.
        return ETHERNET_AND_IP + TCP_WITH_TIMESTAMPS + 20

    def start(self, stage: Stage) -> subprocess.Popen[bytes]:
        network = stage.network
        first, *others = network.paths
        for host in (network.client, network.server):
            host.ip("mptcp limits set subflows 8 add_addr_accepted 8")
        for path in others:
            if path.server_ip == first.server_ip:
                network.client.ip(
                    f"mptcp endpoint add {path.client_ip} dev {path.interface} subflow"
                )
            else:
                flags = "signal backup" if self.standby else "signal"
                network.server.ip(f"mptcp endpoint add {path.server_ip} {flags}")

        end: Command = [sys.executable, "-S", Path(__file__).with_name("tcp_end.py")]
        end += ["mptcp", self.congestion, str(PORT)]
        stage.serve([*end, "serve", stage.file])
        return network.client.start([*end, "get", first.server_ip], stage.log)
