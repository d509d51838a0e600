"""Network namespaces, and the commands that run in them."""

import json
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import IO

Command = list[str | Path]


class LabError(Exception):
    """The lab could not do what a scenario needs."""


def run(command: Command, script: str = "") -> str:
    done = subprocess.run(command, input=script, capture_output=True, text=True, check=False)
    if done.returncode:
        raise LabError(f"{shlex.join(map(str, command))} failed: {done.stderr.strip()}")
    return done.stdout


@dataclass(frozen=True)
class Host:
    """One namespace: an end of the network, or a router."""

    name: str

    @classmethod
    def create(cls, name: str, *, forwards: bool = False) -> "Host":
        run(["ip", "netns", "add", name])
        host = cls(name)
        # A namespace inherits both from the machine. Loose filtering is what systemd sets.
        host.sysctl({"ipv4/ip_forward": int(forwards), "ipv4/conf/all/rp_filter": 2})
        host.ip("link set lo up")
        return host

    def run(self, command: Command, script: str = "") -> str:
        return run(self._inside(command), script)

    def start(self, command: Command, log: IO[bytes]) -> subprocess.Popen[bytes]:
        """A process whose stdout is a pipe. It ends with the trial, if not before."""
        return subprocess.Popen(
            self._inside(command), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        )

    def ip(self, *commands: str) -> None:
        self.run(["ip", "-batch", "-"], "\n".join(commands) + "\n")

    def nft(self, *commands: str) -> None:
        self.run(["nft", "-f", "-"], "\n".join(commands) + "\n")

    def sysctl(self, settings: dict[str, int]) -> None:
        lines = (f"echo {value} >/proc/sys/net/{name}" for name, value in settings.items())
        self.run(["sh", "-e"], "\n".join(lines))

    def transmitted(self) -> tuple[int, int]:
        """The packets and bytes that have left the host, Ethernet headers included."""
        devices = json.loads(self.run(["ip", "-json", "-stats", "link", "show", "type", "veth"]))
        counters = [device["stats64"]["tx"] for device in devices if "stats64" in device]
        return sum(tx["packets"] for tx in counters), sum(tx["bytes"] for tx in counters)

    def _inside(self, command: Command) -> Command:
        return ["nsenter", f"--net=/run/netns/{self.name}", *command]
