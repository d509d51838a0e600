"""Reads QUIC frames: forwards (RFC 9000 section 19), or backwards for VReverso."""

from dataclasses import dataclass, field


class MalformedError(Exception):
    """Bytes that are not what the protocol calls for."""


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.used = 0

    @property
    def left(self) -> int:
        return len(self.data) - self.used

    def take(self, count: int) -> bytes:
        self._advance(count)
        return self.data[self.used - count : self.used]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def varint(self) -> int:
        first = self.integer(1)
        more = (1 << (first >> 6)) - 1
        return (first & 0x3F) << 8 * more | self.integer(more)

    def skip_padding(self) -> None:
        self.used = len(self.data) - len(self.data[self.used :].lstrip(b"\0"))

    def _advance(self, count: int) -> None:
        if count > self.left:
            raise MalformedError(f"{count} bytes wanted, {self.left} left")
        self.used += count


class BackwardCursor(Cursor):
    """Reads from the end, where a varint's last byte gives its length."""

    def take(self, count: int) -> bytes:
        self._advance(count)
        return self.data[self.left : self.left + count]

    def varint(self) -> int:
        last = self.integer(1)
        return (self.integer((1 << (last & 3)) - 1) << 8 | last) >> 2

    def skip_padding(self) -> None:
        self.used = len(self.data) - len(self.data[: self.left].rstrip(b"\0"))


@dataclass
class Frame:
    kind: str
    fields: dict[str, int] = field(default_factory=dict)
    data: bytes = b""

    def __getitem__(self, name: str) -> int:
        return self.fields[name]

    def __str__(self) -> str:
        words = [f"{name}={value}" for name, value in self.fields.items()]
        if self.kind.endswith("CLOSE"):
            words.append(repr(self.data))
        elif self.kind in ("PATH_CHALLENGE", "PATH_RESPONSE"):
            words.append(self.data.hex())
        elif self.data:
            words.append(f"len={len(self.data)}")
        return f"{self.kind}({' '.join(words)})"


# By type: the name, the varint fields, and whether a length and a byte string follow.
REGULAR: dict[int, tuple[str, str, bool]] = {
    0x01: ("PING", "", False),
    0x04: ("RESET_STREAM", "id error size", False),
    0x05: ("STOP_SENDING", "id error", False),
    0x06: ("CRYPTO", "offset", True),
    0x07: ("NEW_TOKEN", "", True),
    0x10: ("MAX_DATA", "limit", False),
    0x11: ("MAX_STREAM_DATA", "id limit", False),
    0x12: ("MAX_STREAMS_BIDI", "limit", False),
    0x13: ("MAX_STREAMS_UNI", "limit", False),
    0x14: ("DATA_BLOCKED", "limit", False),
    0x15: ("STREAM_DATA_BLOCKED", "id limit", False),
    0x16: ("STREAMS_BLOCKED_BIDI", "limit", False),
    0x17: ("STREAMS_BLOCKED_UNI", "limit", False),
    0x19: ("RETIRE_CONNECTION_ID", "sequence", False),
    0x1C: ("CONNECTION_CLOSE", "error frame", True),
    0x1D: ("APPLICATION_CLOSE", "error", True),
    0x1E: ("HANDSHAKE_DONE", "", False),
    0x1F: ("IMMEDIATE_ACK", "", False),
    0xAF: ("ACK_FREQUENCY", "sequence threshold delay reordering", False),
    0x3E75: ("PATH_ABANDON", "path error", False),
    0x3E76: ("PATH_STATUS_BACKUP", "path sequence", False),
    0x3E77: ("PATH_STATUS_AVAILABLE", "path sequence", False),
    0x3E79: ("PATH_RETIRE_CONNECTION_ID", "path sequence", False),
    0x3E7A: ("MAX_PATH_ID", "limit", False),
    0x3E7B: ("PATHS_BLOCKED", "limit", False),
    0x3E7C: ("PATH_CIDS_BLOCKED", "path sequence", False),
}


def varints(cursor: Cursor, names: str) -> dict[str, int]:
    return {name: cursor.varint() for name in names.split()}


def read_frame(cursor: Cursor) -> Frame:
    code = cursor.varint()
    if 0x08 <= code <= 0x0F:
        stream = cursor.varint()
        offset = cursor.varint() if code & 4 else 0
        data = cursor.take(cursor.varint() if code & 2 else cursor.left)
        return Frame("STREAM", {"id": stream, "offset": offset, "fin": code & 1}, data)
    # PATH_ACK and PATH_NEW_CONNECTION_ID put a path ID before their namesakes' fields (RFC 10069).
    path = cursor.varint() if code in (0x3E, 0x3F, 0x3E78) else 0
    if code in (0x02, 0x03, 0x3E, 0x3F):
        fields = {"path": path} | varints(cursor, "largest delay gaps first")
        for _ in range(2 * fields["gaps"]):
            cursor.varint()
        return Frame("ACK", fields | varints(cursor, "ect0 ect1 ce" if code & 1 else ""))
    if code in (0x18, 0x3E78):
        fields = {"path": path} | varints(cursor, "sequence retire")
        connection_id = cursor.take(cursor.integer(1))
        cursor.take(16)
        return Frame("NEW_CONNECTION_ID", fields, connection_id)
    if code in (0x1A, 0x1B):
        return Frame("PATH_CHALLENGE" if code == 0x1A else "PATH_RESPONSE", data=cursor.take(8))
    if code not in REGULAR:
        raise MalformedError(f"unknown frame type {code:#x}")
    kind, names, has_data = REGULAR[code]
    fields = varints(cursor, names)
    return Frame(kind, fields, cursor.take(cursor.varint()) if has_data else b"")


def read_frames(plaintext: bytes, *, backwards: bool) -> list[Frame]:
    """All frames but padding, in the order in which a receiver meets them."""
    cursor = BackwardCursor(plaintext) if backwards else Cursor(plaintext)
    frames = []
    cursor.skip_padding()
    while cursor.left:
        frames.append(read_frame(cursor))
        cursor.skip_padding()
    return frames


def reassemble(frames: list[Frame]) -> bytes:
    """The gap-free start of the byte stream that these STREAM or CRYPTO frames carry."""
    stream = bytearray()
    for frame in sorted(frames, key=lambda frame: frame["offset"]):
        if frame["offset"] <= len(stream):
            stream += frame.data[len(stream) - frame["offset"] :]
    return bytes(stream)
