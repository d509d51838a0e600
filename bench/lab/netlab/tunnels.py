"""A plain TCP download: direct, through `ebbtide forward`, and through `ebbtide vpn`."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .flows import ETHERNET_AND_IP, PORT, TCP_WITH_TIMESTAMPS, Flow, Stage
from .host import Command, Host, LabError

TCP_PORT = 8000
SUBNETS = ("--subnet=10.77.0.0/24", "--subnet=fd00:77::/64")
HUB_IP, HUB_IP6 = "10.77.0.1", "fd00:77::1"
# For a new tunnel to open its paths and find their MTU. Its congestion windows stay cold.
SETTLING_SECONDS = 0.3


@dataclass(frozen=True)
class End:
    """A command of the tool that has said that it is ready."""

    process: subprocess.Popen[bytes]
    ready: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """Starts ends that share a token."""

    binary: Path
    scratch: Path
    log: IO[bytes]
    niceness: int = 0

    def command(self, *words: str) -> Command:
        token = self.scratch / "token"
        if not token.exists():
            token.write_text("a-token-for-the-lab\n")
        tool: Command = ["nice", "-n", str(self.niceness), "env", f"XDG_DATA_HOME={self.scratch}"]
        return [*tool, self.binary, *words, "--token-file", token, "--json"]

    def start(self, host: Host, *words: str) -> End:
        process = host.start(self.command(*words), self.log)
        assert process.stdout
        ready = json.loads(process.stdout.readline() or "{}")
        if not ready.get("ok"):
            raise LabError(f"`ebbtide {words[0]}` did not start: {ready}")
        return End(process, ready)

    def join(self, host: Host, server: End, command: str, *flags: str) -> End:
        url, pin = f"https://{server.ready['listen'][0]}", server.ready["pin"]
        return self.start(host, command, url, f"--pin={pin}", *flags)


def tcp_end(congestion: str, port: int, *words: str | Path) -> Command:
    program = Path(__file__).with_name("tcp_end.py")
    return [sys.executable, "-S", program, "tcp", congestion, str(port), *words]


@dataclass(frozen=True)
class Direct(Flow):
    """The kernel's TCP on the first path. The clock starts when it connects."""

    congestion: str = "cubic"

    @property
    def header_bytes(self) -> int:
        return ETHERNET_AND_IP + TCP_WITH_TIMESTAMPS

    def prepare(self, stage: Stage) -> tuple[str, int]:
        """Returns where the client should connect."""
        return stage.network.paths[0].server_ip, TCP_PORT

    def start(self, stage: Stage) -> subprocess.Popen[bytes]:
        address, port = self.prepare(stage)
        stage.serve(tcp_end(self.congestion, TCP_PORT, "serve", stage.file))
        get = tcp_end(self.congestion, port, "time", address)
        client = stage.network.client.start(get, stage.log)
        assert client.stdout
        os.read(client.stdout.fileno(), 1)
        return client


@dataclass(frozen=True)
class Tunnelled(Direct):
    # How many of the client's interfaces to name; by default all. With 0, the system chooses.
    paths: int | None = None
    server_flags: tuple[str, ...] = ()
    client_flags: tuple[str, ...] = ()

    def connect(self, stage: Stage, server: list[str], client: list[str]) -> None:
        # The kernel's TCP does not wait while another trial builds its network, either.
        network, tool = stage.network, Tool(stage.ebbtide, stage.scratch, stage.log, niceness=-9)
        ips = dict.fromkeys(path.server_ip for path in network.paths[: self.paths or None])
        listen = [f"--listen={ip}:{PORT}" for ip in ips]
        end = tool.start(network.server, *server, *listen, *self.server_flags)
        paths = [f"--path={path.interface}" for path in network.paths[: self.paths]]
        tool.join(network.client, end, *client, *paths, *self.client_flags, "-v")
        time.sleep(SETTLING_SECONDS)


@dataclass(frozen=True)
class Forward(Tunnelled):
    @property
    def header_bytes(self) -> int:
        # UDP; flags, connection ID and packet number; the tag.
        return ETHERNET_AND_IP + 8 + (1 + 8 + 1) + 16

    def prepare(self, stage: Stage) -> tuple[str, int]:
        target = f"127.0.0.1:{TCP_PORT}"
        self.connect(stage, ["serve", f"--allow={target}"], ["forward", f"-L{PORT}:{target}"])
        return "127.0.0.1", PORT


@dataclass(frozen=True)
class Vpn(Tunnelled):
    @property
    def header_bytes(self) -> int:
        # The same; the frame's type and length, and the stream and context IDs; IP and TCP.
        return ETHERNET_AND_IP + 8 + (1 + 8 + 1) + 16 + (3 + 2) + 20 + TCP_WITH_TIMESTAMPS

    def prepare(self, stage: Stage) -> tuple[str, int]:
        self.connect(stage, ["vpn", "--serve", *SUBNETS], ["vpn"])
        return HUB_IP, TCP_PORT
