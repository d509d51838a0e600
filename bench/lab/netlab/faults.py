"""What can happen to a network in mid-transfer. Paths are numbered from 1."""

from collections.abc import Callable
from dataclasses import dataclass

from .topology import FAULT_CHAIN, Network


@dataclass(frozen=True)
class Fault:
    # Seconds after the first byte of payload.
    at: float
    label: str
    apply: Callable[[Network], None]


def blackhole(at: float, path: int) -> Fault:
    """The path drops everything in both directions, and tells nobody."""

    def apply(network: Network) -> None:
        network.paths[path - 1].router.nft(f"add rule {FAULT_CHAIN} drop")

    return Fault(at, f"path {path} blackholed", apply)


def reset(at: float, path: int) -> Fault:
    """The path answers every TCP segment with a reset, as a firewall that has lost its state."""

    def apply(network: Network) -> None:
        rule = f"add rule {FAULT_CHAIN} meta l4proto tcp reject with tcp reset"
        network.paths[path - 1].router.nft(rule)

    return Fault(at, f"path {path} reset", apply)


def mark(at: float, label: str) -> Fault:
    """Something that a flow does by itself."""
    return Fault(at, label, lambda _: None)


def only(at: float, path: int) -> Fault:
    """The path heals, and then all the others are blackholed."""

    def apply(network: Network) -> None:
        survivor = network.paths[path - 1]
        survivor.router.nft(f"flush chain {FAULT_CHAIN}")
        for other in network.paths:
            if other is not survivor:
                other.router.nft(f"add rule {FAULT_CHAIN} drop")

    return Fault(at, f"only path {path}", apply)


def unplug(at: float, path: int) -> Fault:
    """The client's interface goes down, and loses its address and routes."""

    def apply(network: Network) -> None:
        interface = network.paths[path - 1].interface
        network.client.ip(f"link set {interface} down", f"address flush dev {interface}")

    return Fault(at, f"interface {path} down", apply)


def replug(at: float, path: int) -> Fault:
    """The client's interface comes up again, with another address than it had."""

    def apply(network: Network) -> None:
        route = network.paths[path - 1]
        subnet = route.client_ip.rpartition(".")[0]
        network.client.ip(
            f"address add {subnet}.77/24 dev {route.interface}",
            f"link set {route.interface} up",
            route.ip_route,
        )

    return Fault(at, f"interface {path} up", apply)
