"""Decrypts the relay's record into packets and frames, in v1, v2 and VReverso.

It shares no code with the stacks under test, and Wireshark cannot read VReverso.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from .frames import Cursor, Frame, MalformedError, read_frames, reassemble
from .keys import Keys, Secrets, Suite, Version
from .relay import Address, Datagram, Side


class Kind(Enum):
    INITIAL = "Initial"
    ZERO_RTT = "0-RTT"
    HANDSHAKE = "Handshake"
    RETRY = "Retry"
    ONE_RTT = "1-RTT"
    VERSION_NEGOTIATION = "Version Negotiation"
    UNKNOWN_VERSION = "Unknown version"


V1_KINDS = [Kind.INITIAL, Kind.ZERO_RTT, Kind.HANDSHAKE, Kind.RETRY]
V2_KINDS = [Kind.RETRY, Kind.INITIAL, Kind.ZERO_RTT, Kind.HANDSHAKE]
VERSIONS = {version.value: version for version in Version}
SECRET_LABELS = {
    Kind.ZERO_RTT: "{}_EARLY_TRAFFIC_SECRET",
    Kind.HANDSHAKE: "{}_HANDSHAKE_TRAFFIC_SECRET",
    Kind.ONE_RTT: "{}_TRAFFIC_SECRET_0",
}


@dataclass
class Packet:
    datagram: Datagram
    kind: Kind
    version: Version | None
    destination_id: bytes
    source_id: bytes = b""
    token: bytes = b""
    # The rest is known once the packet has been decrypted.
    suite: Suite | None = None
    path: int = 0
    number: int = -1
    key_phase: int = 0
    plaintext: bytes = b""
    frames: list[Frame] = field(default_factory=list)
    # VReverso's header: the stream ID, and the low bytes of the offset.
    hint: tuple[int, bytes] | None = None

    def of_kind(self, kind: str) -> list[Frame]:
        return [frame for frame in self.frames if frame.kind == kind]

    def __str__(self) -> str:
        datagram = self.datagram
        contents = " ".join(map(str, self.frames)) if self.suite else "(not decrypted)"
        return (
            f"{datagram.sent:8.4f} {datagram.sender.value} {datagram.mapped[1]} "
            f"{len(datagram.payload):4}B ecn={datagram.ecn} [{datagram.fate.value}] "
            f"{self.version} {self.kind.value} to={self.destination_id.hex()[:8]} "
            f"path={self.path} #{self.number} k{self.key_phase} {contents}"
        )


def expand_number(truncated: int, bits: int, largest: int) -> int:
    """The packet number nearest to the next expected one (RFC 9000 appendix A.3)."""
    window = 1 << bits
    distance = (truncated - largest - 1 + window // 2) % window - window // 2
    nearest = largest + 1 + distance
    return nearest if nearest >= 0 else truncated


class Connection:
    """The packets of one connection, in the order in which the relay received them."""

    def __init__(self, secrets: Secrets) -> None:
        self.packets: list[Packet] = []
        self.version = Version.V1
        self.id_length = {Side.CLIENT: 0, Side.SERVER: 0}
        self._secrets = secrets
        self._initial_ids: list[bytes] = []
        self._keys: dict[tuple[Side, Kind, Version], list[Keys]] = {}
        self._largest: dict[tuple[Side, Kind, int], int] = defaultdict(lambda: -1)
        self._path_of_id: dict[bytes, int] = {}

    def sent(self, sender: Side, *kinds: Kind) -> list[Packet]:
        """The packets of one side: all of them, or those of the given kinds."""
        return [
            packet
            for packet in self.packets
            if packet.datagram.sender is sender and (not kinds or packet.kind in kinds)
        ]

    def frames(self, sender: Side, frame_kind: str, *kinds: Kind) -> list[Frame]:
        return [f for packet in self.sent(sender, *kinds) for f in packet.of_kind(frame_kind)]

    def crypto(self, sender: Side, kind: Kind) -> bytes:
        return reassemble(self.frames(sender, "CRYPTO", kind))

    def tls_messages(self, sender: Side, kind: Kind) -> dict[int, bytes]:
        """The bodies of the TLS handshake messages at one level, by type."""
        cursor = Cursor(self.crypto(sender, kind))
        messages = {}
        while cursor.left:
            message_type = cursor.integer(1)
            messages[message_type] = cursor.take(cursor.integer(3))
        return messages

    def streams(self, sender: Side) -> dict[int, bytes]:
        pieces = defaultdict(list)
        for frame in self.frames(sender, "STREAM"):
            pieces[frame["id"]].append(frame)
        return {stream: reassemble(frames) for stream, frames in pieces.items()}

    def add(self, packet: Packet, raw: bytes, number_offset: int) -> None:
        self.packets.append(packet)
        sender, kind, version = packet.datagram.sender, packet.kind, packet.version
        if version is None or kind is Kind.RETRY:
            return
        if kind is not Kind.ONE_RTT:
            self.id_length[sender] = len(packet.source_id)
        if kind is Kind.HANDSHAKE:
            self.version = version
        if kind is Kind.INITIAL:
            if sender is Side.CLIENT and packet.destination_id not in self._initial_ids:
                self._initial_ids.append(packet.destination_id)
            candidates = [Keys.initial(cid, sender, version) for cid in self._initial_ids]
        else:
            candidates = self._traffic_keys(sender, kind, version)
        for keys in candidates:
            if self._decrypt(packet, raw, number_offset, keys):
                return

    def _traffic_keys(self, sender: Side, kind: Kind, version: Version) -> list[Keys]:
        if (sender, kind, version) not in self._keys:
            client_random = self.crypto(Side.CLIENT, Kind.INITIAL)[6:38]
            secret = self._secrets.get((SECRET_LABELS[kind].format(sender.name), client_random))
            if secret is None:
                return []
            self._keys[sender, kind, version] = Keys.candidates(secret, version)
        return self._keys[sender, kind, version]

    def _decrypt(self, packet: Packet, raw: bytes, number_offset: int, keys: Keys) -> bool:
        backwards = packet.version is Version.REVERSO
        extended = backwards and packet.kind in (Kind.ZERO_RTT, Kind.ONE_RTT)
        sample_offset = number_offset + (12 if extended else 4)
        if len(raw) < sample_offset + 16:
            return False
        mask = keys.mask(raw[sample_offset : sample_offset + 16])
        first = raw[0] ^ mask[0] & (0x1F if packet.kind is Kind.ONE_RTT else 0x0F)
        protected = raw[number_offset:sample_offset]
        cursor = Cursor(bytes(a ^ b for a, b in zip(protected, mask[1:], strict=False)))
        bits = 8 * ((first & 3) + 1)
        truncated = cursor.integer(bits // 8)
        hint = None
        if extended:
            # The top two bits of each field give the length of the next.
            bits -= 2
            id_size = (truncated >> bits) + 1
            offset_code, stream = divmod(cursor.integer(id_size), 1 << 8 * id_size - 2)
            hint = stream, cursor.take(offset_code + 1)

        sender = packet.datagram.sender
        path = self._path_of_id.get(packet.destination_id, 0)
        space = sender, Kind.ONE_RTT if packet.kind is Kind.ZERO_RTT else packet.kind, path
        number = expand_number(truncated % (1 << bits), bits, self._largest[space])
        phase = first >> 2 & 1 if packet.kind is Kind.ONE_RTT else 0
        header = bytes([first]) + raw[1:number_offset] + cursor.data[: cursor.used]
        plaintext = keys.open(path, number, phase, header, raw[len(header) :])
        if plaintext is None:
            return False
        self._largest[space] = max(self._largest[space], number)
        packet.suite, packet.number, packet.key_phase, packet.hint = keys.suite, number, phase, hint
        packet.path, packet.plaintext = path, plaintext
        packet.frames = read_frames(plaintext, backwards=backwards)
        self._path_of_id |= {f.data: f["path"] for f in packet.of_kind("NEW_CONNECTION_ID")}
        return True


def read_long_header(datagram: Datagram, cursor: Cursor) -> tuple[Packet, int]:
    """Reads up to the packet number. Also returns how many of the packet's bytes remain."""
    first, number = cursor.integer(1), cursor.integer(4)
    destination, source = cursor.take(cursor.integer(1)), cursor.take(cursor.integer(1))
    version = VERSIONS.get(number)
    if version is None:
        kind = Kind.UNKNOWN_VERSION if number else Kind.VERSION_NEGOTIATION
        return Packet(datagram, kind, None, destination, source), cursor.left
    kind = (V2_KINDS if version is Version.V2 else V1_KINDS)[first >> 4 & 3]
    packet = Packet(datagram, kind, version, destination, source)
    if kind is Kind.RETRY:
        packet.token = cursor.take(cursor.left - 16)
        return packet, cursor.left
    if kind is Kind.INITIAL:
        packet.token = cursor.take(cursor.varint())
    return packet, cursor.varint()


class Trace:
    """Every connection that crossed the relay."""

    def __init__(self, record: list[Datagram], secrets: Secrets) -> None:
        self.record = record
        self.connections: list[Connection] = []
        self.faults: list[str] = []
        self._secrets = secrets
        self._by_id: dict[tuple[Address, bytes], Connection] = {}
        self._by_address: dict[Address, Connection] = {}
        for datagram in record:
            try:
                self._split(datagram)
            except MalformedError as error:
                self.faults.append(f"the {datagram.sender.value} at {datagram.sent:.4f}: {error}")

    def lines(self) -> Iterator[str]:
        for number, connection in enumerate(self.connections):
            yield f"connection {number}"
            yield from map(str, connection.packets)
        yield from self.faults

    def _split(self, datagram: Datagram) -> None:
        rest = datagram.payload
        # Some stacks fill a datagram with zeros after its last packet.
        while any(rest):
            if not rest[0] & 0x80:
                self._add_short(datagram, rest)
                return
            cursor = Cursor(rest)
            packet, length = read_long_header(datagram, cursor)
            number_offset = cursor.used
            cursor.take(length)
            self._owner(packet).add(packet, rest[: cursor.used], number_offset)
            rest = rest[cursor.used :]

    def _owner(self, packet: Packet) -> Connection:
        client = packet.datagram.client
        from_client = packet.datagram.sender is Side.CLIENT
        key = client, packet.source_id if from_client else packet.destination_id
        if key not in self._by_id:
            if from_client:
                self.connections.append(Connection(self._secrets))
                self._by_address[client] = self.connections[-1]
            self._by_id[key] = self._at(client)
        return self._by_id[key]

    def _at(self, client: Address) -> Connection:
        # An address that began no connection belongs to a client that has moved.
        return self._by_address.get(client, self.connections[-1])

    def _add_short(self, datagram: Datagram, raw: bytes) -> None:
        connection = self._at(datagram.client)
        receiver = Side.SERVER if datagram.sender is Side.CLIENT else Side.CLIENT
        end = 1 + connection.id_length[receiver]
        connection.add(Packet(datagram, Kind.ONE_RTT, connection.version, raw[1:end]), raw, end)
