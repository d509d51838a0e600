"""The experiments: a network, what happens to it, who competes, and what should hold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import faults, topology
from .faults import Fault
from .flows import Ebbtide, Flow, Mptcp
from .measures import GOODPUT, LONGEST_STALL, SENT_TWICE, STALL_SUM, Measure
from .topology import Network, Shape

MB = 1_000_000


@dataclass(frozen=True)
class Goal:
    """Bounds on a flow's median, or with a `rival` on its median ratio to that one."""

    measure: Measure
    flow: Flow
    rival: Flow | None = None
    at_least: float = -math.inf
    at_most: float = math.inf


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


ONE_PATH = Ebbtide("Ebbtide, one path", paths=1)
EBBTIDE = Ebbtide("Ebbtide")
# CUBIC is Ebbtide's default, and BBR that of many kernels.
MPTCP: list[Flow] = [Mptcp("MPTCP, CUBIC", "cubic"), Mptcp("MPTCP, BBR", "bbr")]

ADDS_UP = [
    Goal(GOODPUT, EBBTIDE, ONE_PATH, at_least=1.9),
    *(Goal(GOODPUT, EBBTIDE, rival, at_least=0.95) for rival in MPTCP),
]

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
        lambda _: [faults.only(0.5 + 5 * turn, 1 + turn % 4) for turn in range(12)],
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
]
