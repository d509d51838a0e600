"""Evidence, from the packets, that the feature which a case is about really happened."""

import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .capture import write_pcap
from .frames import Cursor
from .keys import Suite, Version
from .relay import Address, Fate, Side
from .trace import Connection, Kind, Packet, Trace

CLIENT, SERVER = Side.CLIENT, Side.SERVER
CLIENT_HELLO, SERVER_HELLO, ENCRYPTED_EXTENSIONS = 1, 2, 8
CERTIFICATE, COMPRESSED_CERTIFICATE = 11, 25
KEY_SHARE_EXTENSION, X25519MLKEM768 = 51, 0x11EC
EARLY_DATA_EXTENSION, TRANSPORT_PARAMETERS_EXTENSION = 42, 57
INITIAL_MAX_STREAMS_BIDI, PREFERRED_ADDRESS = 0x08, 0x0D
# NO_ERROR, and the APPLICATION_ERROR that stands for any application's close during the
# handshake (RFC 9000 section 10.2.3); then hq-interop's and HTTP/3's codes for no error.
CLEAN_CLOSES = {"CONNECTION_CLOSE": (0, 0x0C), "APPLICATION_CLOSE": (0, 0x100)}
NOT_ECT, CE = 0, 3
CONTROL_STREAM, DECODER_STREAM = 0x00, 0x03
HEADERS, SETTINGS = 0x01, 0x04
QPACK_MAX_TABLE_CAPACITY = 0x01


class CheckError(Exception):
    """A case has failed, for the reason given."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


@dataclass(frozen=True)
class Evidence:
    trace: Trace
    # The version that the ends should agree on.
    version: Version
    # The sides that Ebbtide played.
    ours: tuple[Side, ...]
    files: dict[str, bytes]
    folder: Path

    @property
    def connection(self) -> Connection:
        """The only connection, or the last."""
        return self.trace.connections[-1]


def closes(connection: Connection, side: Side) -> list[Packet]:
    return [p for p in connection.sent(side) if any(f.kind in CLEAN_CLOSES for f in p.frames)]


def no_errors(evidence: Evidence) -> None:
    """For every case: all frames are well formed, and nobody closes with an error."""
    require(not evidence.trace.faults, f"malformed packets: {evidence.trace.faults[:3]}")
    for connection in evidence.trace.connections:
        for side in Side:
            for kind, clean in CLEAN_CLOSES.items():
                for frame in connection.frames(side, kind):
                    require(frame["error"] in clean, f"the {side.value} sent {frame}")


def handshakes(evidence: Evidence, count: int) -> None:
    """For every case: that many connections were made, in the right version."""
    connections = evidence.trace.connections
    require(len(connections) == count, f"{len(connections)} connections, not {count}")
    for connection in connections:
        for side in Side:
            used = {packet.version for packet in connection.sent(side, Kind.HANDSHAKE)}
            require(used == {evidence.version}, f"the {side.value} shook hands in {used}")


def server_extensions(connection: Connection) -> dict[int, bytes]:
    messages = connection.tls_messages(SERVER, Kind.HANDSHAKE)
    return read_extensions(Cursor(messages[ENCRYPTED_EXTENSIONS]))


def read_extensions(message: Cursor) -> dict[int, bytes]:
    cursor = Cursor(message.take(message.integer(2)))
    extensions = {}
    while cursor.left:
        extension = cursor.integer(2)
        extensions[extension] = cursor.take(cursor.integer(2))
    return extensions


def server_parameters(connection: Connection) -> dict[int, bytes]:
    cursor = Cursor(server_extensions(connection)[TRANSPORT_PARAMETERS_EXTENSION])
    parameters = {}
    while cursor.left:
        parameter = cursor.varint()
        parameters[parameter] = cursor.take(cursor.varint())
    return parameters


def handshake(evidence: Evidence) -> None:
    connection = evidence.connection
    require(not connection.sent(SERVER, Kind.RETRY), "the server sent a Retry")
    for packet in connection.packets:
        if any(frame.kind in CLEAN_CLOSES for frame in packet.frames):
            break  # Stateless resets may follow.
        require(packet.suite, f"the logged keys do not open {packet}")


def transfer(evidence: Evidence) -> None:
    require(closes(evidence.connection, CLIENT), "the client never closed the connection")


def long_rtt(evidence: Evidence) -> None:
    frames = evidence.connection.frames(CLIENT, "CRYPTO", Kind.INITIAL)
    sent = sum(len(frame.data) for frame in frames)
    hello = evidence.connection.crypto(CLIENT, Kind.INITIAL)
    require(sent > len(hello), "the client did not repeat its ClientHello")


def chacha20(evidence: Evidence) -> None:
    hello = Cursor(evidence.connection.tls_messages(CLIENT, Kind.INITIAL)[CLIENT_HELLO][34:])
    hello.take(hello.integer(1))
    # The interop runner wants no other suite offered, but rustls always lists AES-128 for QUIC.
    offered = hello.take(hello.integer(2))
    require(int.from_bytes(offered[:2]) == Suite.CHACHA20.value, f"offered: {offered.hex()}")
    for side in Side:
        used = {packet.suite for packet in evidence.connection.sent(side, Kind.ONE_RTT)}
        require(used - {None} == {Suite.CHACHA20}, f"the {side.value} used {used}")


def multiplexing(evidence: Evidence) -> None:
    limit = Cursor(server_parameters(evidence.connection)[INITIAL_MAX_STREAMS_BIDI]).varint()
    require(limit <= 1000, f"the server allowed {limit} streams from the start")
    require(evidence.connection.frames(SERVER, "MAX_STREAMS_BIDI"), "the limit never rose")


def retry(evidence: Evidence) -> None:
    tokens = {packet.token for packet in evidence.connection.sent(SERVER, Kind.RETRY)}
    require(tokens, "the server sent no Retry")
    initials = evidence.connection.sent(CLIENT, Kind.INITIAL)
    after = [packet.number for packet in initials if packet.token in tokens]
    require(after, "the client never used the token")
    before = [packet.number for packet in initials if not packet.token]
    require(min(after) > max(before), "the client reused packet numbers after the Retry")


def resumption(evidence: Evidence) -> None:
    first, second = (c.tls_messages(SERVER, Kind.HANDSHAKE) for c in evidence.trace.connections)
    certificates = {CERTIFICATE, COMPRESSED_CERTIFICATE}
    require(certificates & set(first), "the first handshake had no certificate")
    require(second and not certificates & set(second), "the second handshake was a full one")


def post_quantum(evidence: Evidence) -> None:
    hello = Cursor(evidence.connection.tls_messages(SERVER, Kind.INITIAL)[SERVER_HELLO][34:])
    hello.take(hello.integer(1))
    # The cipher suite and the compression method.
    hello.take(3)
    group = int.from_bytes(read_extensions(hello)[KEY_SHARE_EXTENSION][:2])
    require(group == X25519MLKEM768, f"the key exchange was {group:#x}")


def compressed_certificate(evidence: Evidence) -> None:
    messages = evidence.connection.tls_messages(SERVER, Kind.HANDSHAKE)
    require(COMPRESSED_CERTIFICATE in messages, "the certificate was not compressed")


def zero_rtt(evidence: Evidence) -> None:
    resumption(evidence)
    connection = evidence.connection
    require(EARLY_DATA_EXTENSION in server_extensions(connection), "the server refused 0-RTT")
    # Streams are counted where they began, since a stalled server makes the client resend.
    early = {frame["id"] for frame in connection.frames(CLIENT, "STREAM", Kind.ZERO_RTT)}
    requests = {stream for stream in connection.streams(CLIENT) if stream % 4 == 0}
    count = len(early & requests)
    require(2 * count >= len(requests), f"only {count} of {len(requests)} requests went in 0-RTT")


def unidirectional(connection: Connection, side: Side, stream_type: int) -> bytes:
    """What follows the type on a side's HTTP/3 stream of that type."""
    for stream, data in connection.streams(side).items():
        if stream & 2 and data[:1] == bytes([stream_type]):
            return data[1:]
    return b""


def field_sections(connection: Connection, side: Side) -> list[bytes]:
    """The payload of the first HEADERS frame on each request stream."""
    sections = []
    for stream, data in connection.streams(side).items():
        cursor = Cursor(data)
        while stream % 4 == 0 and cursor.left:
            frame_type, payload = cursor.varint(), cursor.take(cursor.varint())
            if frame_type == HEADERS:
                sections.append(payload)
                break
    return sections


def http3(evidence: Evidence) -> None:
    for side in Side:
        control = unidirectional(evidence.connection, side, CONTROL_STREAM)
        require(control[:1] == bytes([SETTINGS]), f"the {side.value} sent no SETTINGS")
        count = len(field_sections(evidence.connection, side))
        require(count >= len(evidence.files), f"the {side.value} sent only {count} HEADERS")


def table_capacity(connection: Connection, side: Side) -> int:
    frame = Cursor(unidirectional(connection, side, CONTROL_STREAM)[1:])
    settings = Cursor(frame.take(frame.varint()))
    while settings.left:
        setting, value = settings.varint(), settings.varint()
        if setting == QPACK_MAX_TABLE_CAPACITY:
            return value
    return 0


def dynamic_qpack(evidence: Evidence) -> None:
    http3(evidence)
    for side, other in ((CLIENT, SERVER), (SERVER, CLIENT)):
        # aioquic encodes with a dynamic table, but offers none of its own.
        if other not in evidence.ours and not table_capacity(evidence.connection, other):
            continue
        # A section starts with its Required Insert Count (RFC 9204 section 4.5.1).
        referring = [section for section in field_sections(evidence.connection, side) if section[0]]
        require(referring, f"no field section of the {side.value} used the dynamic table")
        decoder = unidirectional(evidence.connection, other, DECODER_STREAM)
        require(decoder, f"the {other.value} acknowledged nothing on its decoder stream")


def suffered(evidence: Evidence, fate: Fate, *kinds: Kind) -> set[Side]:
    """The senders of packets that met this fate."""
    return {
        packet.datagram.sender
        for connection in evidence.trace.connections
        for packet in connection.packets
        if packet.datagram.fate is fate and packet.kind in kinds
    }


def transfer_suffered(fate: Fate, evidence: Evidence) -> None:
    hit = [p for p in evidence.connection.sent(SERVER) if p.datagram.fate is fate]
    require(
        any(packet.of_kind("STREAM") for packet in hit),
        f"no stream data met this fate: {fate.value}",
    )


def handshakes_suffered(fate: Fate, evidence: Evidence) -> None:
    for kind in (Kind.INITIAL, Kind.HANDSHAKE):
        hit = suffered(evidence, fate, kind)
        require(hit == set(Side), f"{kind.value} packets were not {fate.value} in both directions")


def key_update(evidence: Evidence) -> None:
    for side in Side:
        phases = {p.key_phase for p in evidence.connection.sent(side, Kind.ONE_RTT) if p.suite}
        require(phases == {0, 1}, f"the {side.value} never updated its keys")


def ecn(evidence: Evidence) -> None:
    for side in Side:
        marks = [packet.datagram.ecn for packet in evidence.connection.sent(side) if packet.suite]
        require(
            CE not in marks and set(marks) != {NOT_ECT}, f"the {side.value} marked {set(marks)}"
        )
        reports = [ack.fields.get("ect0") for ack in evidence.connection.frames(side, "ACK")]
        require(any(reports), f"the {side.value} reported no ECN counts")
    for side in evidence.ours:
        data = [packet for packet in evidence.connection.sent(side) if packet.of_kind("STREAM")]
        require(any(p.datagram.ecn for p in data[-5:]), f"the {side.value} gave up marking")


def amplification_limit(evidence: Evidence) -> None:
    connection = evidence.connection
    flight = len(connection.crypto(SERVER, Kind.HANDSHAKE))
    require(flight > 12_000, f"the server's flight of {flight} bytes is too small to be limited")
    require(suffered(evidence, Fate.LOST, *Kind) == {CLIENT}, "the client was not muted")
    # The interop runner lets a factor of four pass. Ebbtide gets no such grace.
    factor = 3 if SERVER in evidence.ours else 4
    arrivals = (packet.datagram.delivered for packet in connection.sent(CLIENT, Kind.HANDSHAKE))
    validated = min(time for time in arrivals if time is not None)
    heard = [d for d in evidence.trace.record if d.sender is CLIENT]
    sent = 0
    for datagram in evidence.trace.record:
        if datagram.sender is SERVER and datagram.sent < validated:
            sent += len(datagram.payload)
            received = sum(
                len(d.payload) for d in heard if d.delivered and d.delivered <= datagram.sent
            )
            require(sent <= factor * received, f"the server answered {received} bytes with {sent}")


def ipv6(evidence: Evidence) -> None:
    hosts = {end[0] for d in evidence.trace.record for end in (d.client, d.mapped)}
    require(hosts == {"::1"}, f"traffic came from {hosts}")


def compatible_negotiation(evidence: Evidence) -> None:
    connection = evidence.connection
    require(connection.packets[0].version is Version.V1, "the client did not open in v1")
    require(not connection.sent(SERVER, Kind.VERSION_NEGOTIATION), "it took a round trip")
    hello = {p.version for p in connection.sent(SERVER, Kind.INITIAL) if p.of_kind("CRYPTO")}
    require(hello == {evidence.version}, f"the ServerHello came in {hello}")


def paths(packets: list[Packet]) -> dict[tuple[Address, Address], list[Packet]]:
    """Packets by the path that the server sees, in order of first use."""
    by_path = defaultdict(list)
    for packet in packets:
        by_path[packet.datagram.mapped, packet.datagram.front].append(packet)
    return by_path


def validated_new_paths(evidence: Evidence, count: int) -> None:
    """The server challenged each new path (Ebbtide: at once), was answered, and sent data."""
    connection = evidence.connection
    _, *new = paths(connection.sent(SERVER)).values()
    require(len(new) == count, f"the server used {len(new)} new paths, not {count}")
    answers = {frame.data for frame in connection.frames(CLIENT, "PATH_RESPONSE")}
    for packets in new:
        if SERVER in evidence.ours:
            require(packets[0].of_kind("PATH_CHALLENGE"), f"no challenge in {packets[0]}")
        challenges = {f.data for packet in packets for f in packet.of_kind("PATH_CHALLENGE")}
        require(challenges & answers, "the client answered no challenge on a new path")
        require(any(p.of_kind("STREAM") for p in packets), "a new path carried no data")


def rebind_port(evidence: Evidence) -> None:
    validated_new_paths(evidence, 2)


def rebind_address(evidence: Evidence) -> None:
    rebind_port(evidence)
    hosts = {packet.datagram.mapped[0] for packet in evidence.connection.sent(SERVER)}
    require(len(hosts) == 3, f"the server saw the client only at {hosts}")


def migration(evidence: Evidence) -> None:
    validated_new_paths(evidence, 1)
    old, new = paths(evidence.connection.sent(CLIENT)).values()
    reused = new[0].destination_id in {packet.destination_id for packet in old}
    require(not reused, "the client used one connection ID on both paths")


def preferred_address(evidence: Evidence) -> None:
    migration(evidence)
    offer = server_parameters(evidence.connection).get(PREFERRED_ADDRESS, b"")
    port = evidence.connection.sent(CLIENT)[-1].datagram.front[1]
    require(offer[4:6] == port.to_bytes(2), "the client did not end at the preferred address")


def wireshark(evidence: Evidence) -> None:
    """tshark finds the file in a capture when given Ebbtide's key log, and only then."""
    capture = evidence.folder / "capture.pcap"
    write_pcap(capture, evidence.trace.record)
    port = evidence.trace.record[0].front[1]

    def stream_data(*options: str) -> str:
        command = ["tshark", "-n", "-r", str(capture), "-d", f"udp.port=={port},quic", *options]
        command += ["-T", "fields", "-e", "quic.stream_data"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    (contents,) = evidence.files.values()
    start = contents[:32].hex()
    require(start not in stream_data(), "the file is readable without keys")
    for side in evidence.ours:
        decrypted = stream_data("-o", f"tls.keylog_file:{evidence.folder / f'{side.value}.keys'}")
        require(start in decrypted, f"tshark could not decrypt with the {side.value}'s key log")


def client_got_duplicates(evidence: Evidence) -> bool:
    """Whether stream data arrived twice, which can make quiceh overwrite what it has stored."""
    arrived = [
        (frame["id"], frame["offset"])
        for packet in evidence.connection.sent(SERVER)
        if packet.datagram.delivered
        for frame in packet.of_kind("STREAM")
    ]
    return len(set(arrived)) < len(arrived)


def strict_reverso(evidence: Evidence) -> None:
    """Ebbtide keeps the rules without which quiceh loses or misplaces data."""
    for side in evidence.ours:
        for connection in evidence.trace.connections:
            originals: dict[int, list[range]] = defaultdict(list)
            for packet in connection.sent(side, Kind.ZERO_RTT, Kind.ONE_RTT):
                if packet.hint:
                    strict_packet(packet, packet.hint, originals)


def strict_packet(
    packet: Packet, hint: tuple[int, bytes], originals: dict[int, list[range]]
) -> None:
    streams = packet.of_kind("STREAM")
    if not streams:
        require(hint[0] == 0, f"the header names a stream that is absent: {packet}")
        return
    require(len(streams) == 1, f"several STREAM frames: {packet}")
    frame = streams[0]
    leftmost = frame is packet.frames[-1] and packet.plaintext.startswith(frame.data)
    require(leftmost, f"stream data is not leftmost: {packet}")
    exact = hint == (frame["id"], frame["offset"].to_bytes(8)[-len(hint[1]) :])
    require(exact, f"the header says {hint}: {packet}")
    # quiceh discards a whole packet whose data it has already.
    others = {other.kind for other in packet.frames} - {"STREAM", "ACK", "PING"}
    require(not others, f"control frames beside stream data: {packet}")

    start, end = frame["offset"], frame["offset"] + len(frame.data)
    earlier = originals[frame["id"]]
    if not earlier or start >= earlier[-1].stop:
        earlier.append(range(start, end))
    else:
        inside = any(original.start <= start and end <= original.stop for original in earlier)
        require(inside, f"a retransmission crosses the original boundaries: {packet}")
