"""The experiments: a network, what happens to it, who competes, and what should hold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import faults, topology
from .faults import Fault
from .flows import CONTROLLERS, Ebbtide, Flow, Mptcp, Scripted, Tcpls
from .measures import (
    COMPLETION,
    FAIRNESS_AFTER,
    FAIRNESS_BEFORE,
    GOODPUT,
    LONGEST_STALL,
    MEASURES,
    RECOVERY,
    SENT_TWICE,
    STALL_SUM,
    WORST_WINDOW,
    Measure,
)
from .topology import Network, Shape
from .tunnels import Direct, Forward, Vpn

MB = 1_000_000


@dataclass(frozen=True)
class Goal:
    """Bounds on a flow's median, or with a `rival` on its median ratio to that one."""

    measure: Measure
    flow: Flow
    rival: Flow | None = None
    at_least: float = -math.inf
    at_most: float = math.inf
    # Whether the bounds are on the difference from the rival instead.
    subtracts: bool = False


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    topology: Callable[[Sequence[Shape], Path], Network]
    shapes: list[Shape]
    size: int
    flows: list[Flow]
    # Besides these, every download must be whole and right within `time_limit` seconds.
    goals: list[Goal]
    # Given the round's number, from 0.
    faults: Callable[[int], list[Fault]] = lambda _: []
    time_limit: float = 30
    # When a TCP flow starts to share the first path.
    rival_from: float | None = None
    # Sizes to download too, for a chart of each flow's time over the last flow's.
    smaller_sizes: tuple[int, ...] = ()

    @property
    def measures(self) -> list[Measure]:
        return list(dict.fromkeys([*(goal.measure for goal in self.goals), *MEASURES]))


ONE_PATH = Ebbtide("Ebbtide, one path", paths=1)
EBBTIDE = Ebbtide("Ebbtide")
# CUBIC is Ebbtide's default, and BBR that of many kernels.
MPTCP: list[Flow] = [Mptcp("MPTCP, CUBIC", "cubic"), Mptcp("MPTCP, BBR", "bbr")]

ADDS_UP = [
    Goal(GOODPUT, EBBTIDE, ONE_PATH, at_least=1.9),
    *(Goal(GOODPUT, EBBTIDE, rival, at_least=0.95) for rival in MPTCP),
    # A rival whose second subflow never joined would be no rival.
    *(Goal(GOODPUT, rival, ONE_PATH, at_least=1.5) for rival in MPTCP),
]

TCPLS = Tcpls("Ebbtide TCPLS")
TCPLS_ONE_PATH = Tcpls("Ebbtide TCPLS, one path", paths=1)
SMALL_RECORDS = Tcpls("Ebbtide TCPLS, 1,500-byte records", server_flags=("--record-size=1500",))
STANDBY = Tcpls("Ebbtide TCPLS", standby=True)
MPTCP_STANDBY = Mptcp("MPTCP, CUBIC", standby=True)
AUTO = Tcpls("Ebbtide, default flags", paths=0, client_flags=())
TCPLS_AT_ONCE = Tcpls("Ebbtide, --transport tcpls", paths=0, client_flags=("--transport=tcpls",))
MOVES = (1.5, 2), (4, 1)
MIGRATING = [Scripted(f"Ebbtide TCPLS, {name.upper()}", name, MOVES) for name in ("bbr", "cubic")]
# Each of CUBIC's ordinary losses holds up the stream too. This shows by how much.
STAYING = Scripted("Ebbtide TCPLS, CUBIC, not migrating")
TIMID, CUBIC = Path(__file__).with_name("timid.bpf.c"), CONTROLLERS / "cubic.bpf.c"
UPGRADED = Scripted("Ebbtide TCPLS", controllers=((0, TIMID), (10, CUBIC)))
TUNNELS: list[Flow] = [Forward("Ebbtide forward"), Vpn("Ebbtide VPN")]
# What TCP delivers on a path of the default shape.
PATH_GOODPUT = Shape().mbit_per_second * 1448 / 1500


def vpn_overhead(name: str, congestion: str, smaller_sizes: tuple[int, ...] = ()) -> Scenario:
    """The experiments of the Pluginized QUIC paper, sections 4.2 and 4.5."""
    one = Vpn("Ebbtide VPN, one path", congestion, paths=1)
    two, direct = Vpn("Ebbtide VPN, two paths", congestion), Direct("Direct", congestion)
    return Scenario(
        name,
        f"TCP with {congestion.upper()} through the VPN, at 25 Mbit/s and 20 ms",
        topology.multihomed,
        [Shape()] * 2,
        10 * MB,
        [one, two, direct],
        [Goal(COMPLETION, one, direct, at_most=1.07), Goal(COMPLETION, two, direct, at_most=0.6)],
        smaller_sizes=smaller_sizes,
    )


def rotation(_: int) -> list[Fault]:
    return [faults.only(0.5 + 5 * turn, 1 + turn % 4) for turn in range(12)]


def second_interface_down(shapes: Sequence[Shape], delay_program: Path) -> Network:
    network = topology.laptop(shapes, delay_program)
    faults.unplug(0, 2).apply(network)
    return network


def udp_dropped(shapes: Sequence[Shape], delay_program: Path) -> Network:
    network = topology.multihomed(shapes, delay_program)
    network.paths[0].router.nft(f"add rule {topology.FAULT_CHAIN} meta l4proto udp drop")
    return network


SCENARIOS = [
    Scenario(
        "aggregate",
        "Two paths of 25 Mbit/s and 20 ms",
        topology.multihomed,
        [Shape()] * 2,
        20 * MB,
        [EBBTIDE, *MPTCP, ONE_PATH],
        ADDS_UP,
    ),
    Scenario(
        "laptop",
        "Two interfaces behind NATs, and one server address",
        topology.laptop,
        [Shape()] * 2,
        20 * MB,
        [EBBTIDE, *MPTCP, ONE_PATH],
        ADDS_UP,
    ),
    Scenario(
        "blackhole",
        "One of two paths is blackholed",
        topology.multihomed,
        [Shape()] * 2,
        20 * MB,
        [EBBTIDE, *MPTCP],
        [
            *(Goal(LONGEST_STALL, EBBTIDE, rival, at_most=0.5) for rival in MPTCP),
            *(Goal(STALL_SUM, EBBTIDE, rival, at_most=0.5) for rival in MPTCP),
            Goal(SENT_TWICE, EBBTIDE, at_most=5),
        ],
        lambda number: [faults.blackhole(1.5, 1 + number % 2)],
    ),
    Scenario(
        "rotation",
        "Three of four paths are blackholed, in rotation",
        topology.multihomed,
        [Shape()] * 4,
        60 * MB,
        [EBBTIDE],
        [],
        rotation,
        time_limit=60,
    ),
    Scenario(
        "roaming",
        "A laptop's interfaces go down, and come back with new addresses",
        topology.laptop,
        [Shape()] * 2,
        30 * MB,
        [EBBTIDE],
        [Goal(LONGEST_STALL, EBBTIDE, at_most=500)],
        lambda _: [
            faults.unplug(1, 1),
            faults.replug(2.5, 1),
            faults.unplug(4, 2),
            faults.replug(5.5, 2),
        ],
    ),
    Scenario(
        "readdress",
        "A laptop's only interface comes back with a new address",
        topology.laptop,
        [Shape()],
        10 * MB,
        [EBBTIDE],
        [Goal(LONGEST_STALL, EBBTIDE, at_most=1500)],
        lambda _: [faults.unplug(1, 1), faults.replug(1.5, 1)],
    ),
    Scenario(
        "tether",
        "A second interface first comes up after the only one has gone",
        second_interface_down,
        [Shape()] * 2,
        10 * MB,
        [EBBTIDE],
        [Goal(LONGEST_STALL, EBBTIDE, at_most=1500)],
        lambda _: [faults.unplug(1, 1), faults.replug(1.5, 2)],
    ),
    Scenario(
        "tcpls-fallback",
        "The network drops UDP",
        udp_dropped,
        [Shape()],
        MB,
        [AUTO, TCPLS_AT_ONCE],
        [Goal(COMPLETION, AUTO, TCPLS_AT_ONCE, at_most=500, subtracts=True)],
    ),
    Scenario(
        "tcpls-blackhole",
        "The path in use is blackholed, and another stands by",
        topology.multihomed,
        [Shape()] * 2,
        8 * MB,
        [STANDBY, MPTCP_STANDBY],
        [Goal(RECOVERY, STANDBY, at_most=400)],
        lambda _: [faults.blackhole(1.5, 1)],
    ),
    Scenario(
        "tcpls-reset",
        "The path in use is reset, and another stands by",
        topology.multihomed,
        [Shape()] * 2,
        8 * MB,
        [STANDBY, MPTCP_STANDBY],
        [Goal(RECOVERY, STANDBY, at_most=150)],
        lambda _: [faults.reset(1.5, 1)],
    ),
    Scenario(
        "tcpls-rotation",
        "Three of four paths are blackholed, in rotation",
        topology.multihomed,
        [Shape()] * 4,
        60 * MB,
        [TCPLS, MPTCP[0]],
        [],
        rotation,
        time_limit=90,
    ),
    Scenario(
        "tcpls-migration",
        "The client migrates to another path, and back",
        topology.multihomed,
        [Shape()] * 2,
        23 * MB,
        [*MIGRATING, STAYING],
        [Goal(WORST_WINDOW, flow, at_least=round(0.9 * PATH_GOODPUT, 1)) for flow in MIGRATING],
        lambda _: [faults.mark(at, f"to path {path}") for at, path in MOVES],
    ),
    Scenario(
        "tcpls-aggregate",
        "Two paths of 25 Mbit/s and 20 ms",
        topology.multihomed,
        [Shape()] * 2,
        20 * MB,
        [TCPLS, SMALL_RECORDS, MPTCP[0], TCPLS_ONE_PATH],
        [Goal(GOODPUT, flow, TCPLS_ONE_PATH, at_least=1.9) for flow in (TCPLS, SMALL_RECORDS)],
    ),
    Scenario(
        "tcpls-ebpf",
        "A timid flow receives CUBIC as eBPF, at 100 Mbit/s and 60 ms",
        topology.multihomed,
        [Shape(100, 60, 750_000)],
        200 * MB,
        [UPGRADED],
        [
            Goal(FAIRNESS_BEFORE, UPGRADED, at_most=0.75),
            Goal(FAIRNESS_AFTER, UPGRADED, at_least=0.9),
        ],
        lambda _: [faults.mark(UPGRADED.controllers[-1][0], "CUBIC sent")],
        time_limit=120,
        rival_from=3,
    ),
    vpn_overhead("vpn", "cubic", (10_000, 100_000, MB)),
    vpn_overhead("vpn-bbr", "bbr"),
    Scenario(
        "tunnel-readdress",
        "A tunnel's only interface comes back with a new address",
        topology.laptop,
        [Shape()],
        10 * MB,
        [
            *TUNNELS,
            Forward("Ebbtide forward, no --path", paths=0),
            Vpn("Ebbtide VPN, no --path", paths=0),
        ],
        [],
        lambda _: [faults.unplug(1, 1), faults.replug(1.5, 1)],
    ),
    Scenario(
        "tunnel-blackhole",
        "One of a tunnel's two paths is blackholed",
        topology.multihomed,
        [Shape()] * 2,
        15 * MB,
        TUNNELS,
        [],
        lambda number: [faults.blackhole(1, 1 + number % 2)],
    ),
]
