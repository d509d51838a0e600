"""Writes the relay's record as a pcap file, which needs no right to capture."""

import ipaddress
import struct
from pathlib import Path

from .relay import Datagram, Side

LINKTYPE_RAW = 101
UDP = 17


def ip_packet(datagram: Datagram) -> bytes:
    """The datagram as the client's interface would show it. Checksums are left out."""
    source, destination = datagram.client, datagram.front
    if datagram.sender is Side.SERVER:
        source, destination = destination, source
    length = 8 + len(datagram.payload)
    hosts = b"".join(ipaddress.ip_address(end[0]).packed for end in (source, destination))
    if len(hosts) == 8:
        header = struct.pack("!BBHIBBH", 0x45, datagram.ecn, 20 + length, 0, 64, UDP, 0)
    else:
        header = struct.pack("!IHBB", 6 << 28 | datagram.ecn << 20, length, UDP, 64)
    udp = struct.pack("!HHHH", source[1], destination[1], length, 0)
    return header + hosts + udp + datagram.payload


def write_pcap(path: Path, record: list[Datagram]) -> None:
    with path.open("wb") as out:
        out.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 17, LINKTYPE_RAW))
        for datagram in record:
            packet = ip_packet(datagram)
            seconds, micros = divmod(int(datagram.sent * 1e6), 1_000_000)
            out.write(struct.pack("<IIII", seconds, micros, len(packet), len(packet)) + packet)
