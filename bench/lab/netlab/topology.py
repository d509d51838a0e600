"""Builds networks. Every path is: client, veth, router, delay line, router, veth, server."""

import fcntl
import os
import struct
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .host import Host

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
# Four packets, so that a late timer costs the bottleneck no capacity.
BURST_BYTES = 6000
# The nftables chain in which a path's router applies faults.
FAULT_CHAIN = "inet lab faults"


@dataclass(frozen=True)
class Shape:
    """What a path is like, in each direction. Rate and queue count IP packets."""

    mbit_per_second: float = 25
    rtt_ms: float = 20
    queue_bytes: int = 125_000


@dataclass(frozen=True)
class Route:
    """One of the paths between the client and the server."""

    interface: str
    client_ip: str
    gateway: str
    server_ip: str
    # Where the client's routing table sends through this path.
    destination: str
    router: Host
    delay_line: subprocess.Popen[bytes]

    @property
    def ip_route(self) -> str:
        return f"route replace {self.destination} via {self.gateway} dev {self.interface}"


@dataclass(frozen=True)
class Network:
    client: Host
    server: Host
    paths: list[Route]

    @property
    def server_ips(self) -> list[str]:
        return list(dict.fromkeys(path.server_ip for path in self.paths))

    def stop(self) -> float:
        """Ends the delay lines. Returns the most that one overshot its delay, in seconds."""
        return max(int(path.delay_line.communicate()[0]) for path in self.paths) / 1e6


def multihomed(shapes: Sequence[Shape], delay_program: Path) -> Network:
    """Separate networks, in each of which both ends have an address."""
    client, server = Host.create("client"), Host.create("server")
    paths = []
    for n, shape in enumerate(shapes, 1):
        near = Host.create(f"near{n}", forwards=True)
        far = Host.create(f"far{n}", forwards=True)
        line = long_link(near, far, n, shape, delay_program)
        client_ip, gateway = plug(client, f"c{n}", near, f"10.{n}.1")
        server_ip, server_gateway = plug(server, f"s{n}", far, f"10.{n}.2")
        far.ip(f"route add 10.{n}.1.0/24 dev down{n}")
        server.ip(f"route add 10.{n}.1.0/24 via {server_gateway}")
        paths.append(Route(f"c{n}", client_ip, gateway, server_ip, f"10.{n}.2.0/24", near, line))
        client.ip(paths[-1].ip_route)
    return Network(client, server, paths)


def laptop(shapes: Sequence[Shape], delay_program: Path) -> Network:
    """A default route and a NAT for each interface, no policy routing, and one server address."""
    client, server = Host.create("client"), Host.create("server")
    internet = Host.create("internet", forwards=True)
    server_ip, server_gateway = plug(server, "s1", internet, "203.0.113")
    server.ip(f"route add default via {server_gateway}")
    paths = []
    for n, shape in enumerate(shapes, 1):
        near = Host.create(f"near{n}", forwards=True)
        line = long_link(near, internet, n, shape, delay_program)
        client_ip, gateway = plug(client, f"c{n}", near, f"192.168.{n}")
        near.nft(
            "add table ip nat",
            "add chain ip nat out { type nat hook postrouting priority srcnat; }",
            f"add rule ip nat out ip saddr 192.168.{n}.0/24 snat to 198.51.100.{n} random",
        )
        internet.ip(f"route add 198.51.100.{n} dev down{n}")
        default = f"default metric {100 * n}"
        paths.append(Route(f"c{n}", client_ip, gateway, server_ip, default, near, line))
        client.ip(paths[-1].ip_route)
    return Network(client, server, paths)


def plug(host: Host, interface: str, router: Host, subnet: str) -> tuple[str, str]:
    """Joins a host to a router in a /24. Returns their addresses."""
    address, gateway = f"{subnet}.2", f"{subnet}.1"
    host.ip(
        # Without batches on the wire, the queue and the faults meet single packets.
        f"link add {interface} gso_max_segs 1 type veth peer name lan netns {router.name}",
        f"link set {interface} addrgenmode none",
        f"address add {address}/24 dev {interface}",
        f"link set {interface} up",
    )
    router.ip(f"address add {gateway}/24 dev lan", "link set lan up")
    return address, gateway


def long_link(
    near: Host, far: Host, n: int, shape: Shape, program: Path
) -> subprocess.Popen[bytes]:
    """Joins two routers by a bottleneck and a delay in each direction."""
    ends = {f"up{n}": near, f"down{n}": far}
    fds = [open_tun(name, router, shape) for name, router in ends.items()]
    near.ip(f"route add default dev up{n}")
    near.nft(
        "add table inet lab",
        f"add chain {FAULT_CHAIN} {{ type filter hook forward priority filter; }}",
    )
    # A network does not wait for a processor.
    command = ["nice", "-n", "-10", str(program), str(round(shape.rtt_ms * 500)), *map(str, fds)]
    line = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=fds)
    for fd in fds:
        os.close(fd)
    return line


def open_tun(name: str, router: Host, shape: Shape) -> int:
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    subprocess.run(["ip", "link", "set", name, "netns", router.name], check=True)
    # Reverse-path filtering drops all that arrives on a device without an address.
    router.ip(f"address add 169.254.0.1/32 dev {name}", f"link set {name} up")
    tbf = f"rate {shape.mbit_per_second}mbit burst {BURST_BYTES} limit {shape.queue_bytes}"
    router.run(["tc", "qdisc", "add", "dev", name, "root", "tbf", *tbf.split()])
    return fd
