"""Evidence for the cases with two paths (RFC 10069)."""

from collections import Counter

from . import checks
from .checks import CLIENT, SERVER, Evidence, require
from .relay import Fate, Side
from .trace import Kind, Packet


def data_by_path(packets: list[Packet]) -> Counter[int]:
    data: Counter[int] = Counter()
    for packet in packets:
        data[packet.path] += sum(len(frame.data) for frame in packet.of_kind("STREAM"))
    return data


def two_validated_paths(evidence: Evidence) -> None:
    """Each path ID kept to a link of its own, and both ends validated the second."""
    connection = evidence.connection
    opened = [p for p in connection.packets if p.kind is Kind.ONE_RTT and p.suite]
    links = {(packet.path, packet.datagram.front) for packet in opened}
    require(len(links) == len({front for _, front in links}) == 2, f"the paths ran as {links}")
    for side, other in ((CLIENT, SERVER), (SERVER, CLIENT)):
        second = [packet for packet in connection.sent(side) if packet.path == 1]
        challenges = {frame.data for packet in second for frame in packet.of_kind("PATH_CHALLENGE")}
        answers = {frame.data for frame in connection.frames(other, "PATH_RESPONSE")}
        require(challenges & answers, f"the {side.value} did not validate the second path")


def both_carry_data(evidence: Evidence) -> None:
    two_validated_paths(evidence)
    connection = evidence.connection
    data = data_by_path([p for p in connection.sent(SERVER) if p.datagram.delivered])
    require(min(data[0], data[1]) >= data.total() / 10, f"the paths carried {dict(data)} bytes")
    acknowledged = {ack["path"] for ack in connection.frames(CLIENT, "ACK", Kind.ONE_RTT)}
    require(acknowledged == {0, 1}, f"the client acknowledged the paths {acknowledged}")


def loss(evidence: Evidence) -> None:
    both_carry_data(evidence)
    checks.transfer_suffered(Fate.LOST, evidence)


def key_update(evidence: Evidence) -> None:
    both_carry_data(evidence)
    checks.key_update(evidence)
    updated = {packet.path for packet in evidence.connection.sent(SERVER) if packet.key_phase}
    require(updated == {0, 1}, f"the server's new keys were used on the paths {updated}")


def abandon(evidence: Evidence) -> None:
    two_validated_paths(evidence)
    for side in Side:
        closed = {frame["path"] for frame in evidence.connection.frames(side, "PATH_ABANDON")}
        require(closed == {0}, f"the {side.value} abandoned the paths {closed}")
    packets = evidence.connection.sent(SERVER)
    answer = next(n for n, packet in enumerate(packets) if packet.of_kind("PATH_ABANDON"))
    before, after = data_by_path(packets[:answer]), data_by_path(packets[answer:])
    require(before[0], "the first path never carried data")
    # The relay reads one link at a time, so a burst that left earlier may be recorded later.
    require(after[1] > 10 * after[0], f"after the closure, the paths carried {dict(after)} bytes")


def backup(evidence: Evidence) -> None:
    two_validated_paths(evidence)
    marked = {frame["path"] for frame in evidence.connection.frames(CLIENT, "PATH_STATUS_BACKUP")}
    require(marked == {1}, f"the client marked the paths {marked} as backups")
    # The status is a wish, which noq's server leaves to its application.
    if SERVER in evidence.ours:
        data = data_by_path(evidence.connection.sent(SERVER))
        require(data[1] < data[0] / 10, f"the backup carried {data[1]} of {data.total()} bytes")
