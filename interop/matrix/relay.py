"""A UDP relay on loopback that behaves like a bad network and records all that it sees."""

import heapq
import itertools
import math
import random
import selectors
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

from .frames import Cursor, MalformedError

Address = tuple[str, int]

# The interop runner's link: 10 Mbit/s, a queue of 25 packets, and Ethernet's MTU.
BYTES_PER_SECOND = 10_000_000 / 8
QUEUE_SECONDS = 25 * 1500 / BYTES_PER_SECOND
MAX_PAYLOAD = {socket.AF_INET: 1472, socket.AF_INET6: 1452}
LONGEST_BURST = 3
# Lets a burst wait for a relay that is short of CPU, instead of vanishing unrecorded.
SOCKET_BUFFER = 4 << 20
READS_PER_STEP = 256

ECN_OPTIONS = {
    socket.AF_INET: (socket.IPPROTO_IP, socket.IP_RECVTOS, socket.IP_TOS),
    socket.AF_INET6: (socket.IPPROTO_IPV6, socket.IPV6_RECVTCLASS, socket.IPV6_TCLASS),
}


class Side(Enum):
    CLIENT = "client"
    SERVER = "server"


class Fate(Enum):
    PASSED = "passed"
    LOST = "lost"
    CORRUPTED = "corrupted"
    BLACK_HOLE = "black hole"
    QUEUE_FULL = "queue full"
    TOO_BIG = "too big"
    STALE_ADDRESS = "stale address"


@dataclass(frozen=True)
class Network:
    """The faults of one case. Events are placed by progress, so a slow machine sees them too."""

    delay: float = 0.015
    loss: float = 0.0
    corruption: float = 0.0
    # How long into a flow those two last.
    fault_seconds: float = math.inf
    # The client's datagrams to lose straight after its first flight.
    mute_client: int = 0
    # Bytes from the server after which nothing passes for `outage_seconds`.
    outage_after: int | None = None
    outage_seconds: float = 2.0
    # Bytes from the server after which the client appears from a new port, or a new host too.
    rebind_after: tuple[int, ...] = ()
    rebind_host: bool = False


@dataclass
class Datagram:
    """A datagram as its sender wrote it, and what became of it."""

    sender: Side
    payload: bytes
    ecn: int
    sent: float
    # The client's own address, and the one that it sends to.
    client: Address
    front: Address
    # The client's address as the server sees it.
    mapped: Address
    fate: Fate = Fate.PASSED
    delivered: float | None = None


@dataclass
class Link:
    """One direction of one flow, with a random sequence of its own."""

    rng: random.Random
    busy_until: float = 0.0
    datagrams: int = 0
    carried: int = 0
    burst: int = 0

    def strikes(self, rate: float) -> bool:
        hit = self.rng.random() < rate and self.burst < LONGEST_BURST
        self.burst = self.burst + 1 if hit else 0
        return hit


@dataclass
class Flow:
    """All traffic between one client socket and one of the relay's addresses."""

    client: Address
    front: socket.socket
    server: Address
    back: socket.socket
    links: dict[Side, Link]
    started: float
    muted: int = 0
    rebinds: int = 0
    outage_end: float | None = None


@dataclass(order=True)
class InFlight:
    due: float
    order: int
    flow: Flow = field(compare=False)
    datagram: Datagram = field(compare=False)
    payload: bytes = field(compare=False)


def address_of(sock: socket.socket) -> Address:
    host, port = sock.getsockname()[:2]
    return host, port


def token_field(payload: bytes) -> range:
    """Where a v1 Initial packet has its token and that token's length, if it has one."""
    cursor = Cursor(payload)
    with suppress(MalformedError):
        if cursor.integer(1) & 0xB0 == 0x80 and cursor.integer(4) == 1:
            for _ in ("destination ID", "source ID"):
                cursor.take(cursor.integer(1))
            start = cursor.used
            if cursor.take(cursor.varint()):
                return range(start, cursor.used)
    return range(0)


def corrupt(payload: bytes, rng: random.Random) -> bytes:
    """Changes one byte: half of the time in the header, where it does the most harm."""
    # A server may close on a damaged Retry token without opening the packet (RFC 9000 section
    # 8.1.2), as ngtcp2 does.
    spared = token_field(payload)
    while True:
        reach = min(len(payload), 50) if rng.random() < 0.5 else len(payload)
        at, damaged = rng.randrange(reach), bytearray(payload)
        damaged[at] ^= rng.randrange(1, 256)
        # Version 0 would forge a Version Negotiation packet, which a client has to believe.
        if at not in spared and (any(damaged[1:5]) or not any(payload[1:5])):
            return bytes(damaged)


class Relay:
    """Forwards between clients and one server for as long as `step` is called."""

    def __init__(self, server: Address, network: Network, seed: str) -> None:
        self.record: list[Datagram] = []
        self._network = network
        self._seed = seed
        self._host = server[0]
        self._family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        self._selector = selectors.DefaultSelector()
        self._flows: dict[tuple[Address, socket.socket], Flow] = {}
        self._in_flight: list[InFlight] = []
        self._order = itertools.count()
        self._shadowed: tuple[Address, Address] | None = None
        self._start = time.monotonic()
        self.address = self._open_front(server)
        # What is sent here reaches the same server, over a link of its own.
        self.second_address = self._open_front(server)

    def shadow(self, preferred: Address, behind: Address) -> None:
        """Also relays, to `behind`, what the first client sends to a server's preferred address.

        ngtcp2 can only advertise an address that it has bound itself. The relay therefore binds
        the same one and connects it to the client, whose datagrams Linux then hands to the
        connected socket. The relay's own still reach the server.
        """
        self._shadowed = preferred, behind

    def step(self, longest: float) -> None:
        """Waits up to `longest` seconds for something to do, and does it."""
        if self._in_flight:
            longest = min(longest, self._in_flight[0].due - self._now())
        for key, _ in self._selector.select(max(longest, 0)):
            with suppress(BlockingIOError, ConnectionRefusedError):
                for _ in range(READS_PER_STEP):
                    key.data()
        while self._in_flight and self._in_flight[0].due <= self._now():
            self._deliver(heapq.heappop(self._in_flight))

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()

    def _now(self) -> float:
        return time.monotonic() - self._start

    def _open_front(self, server: Address) -> Address:
        front = self._bind((self._host, 0))
        self._selector.register(
            front, selectors.EVENT_READ, partial(self._from_client, front, server)
        )
        return address_of(front)

    def _bind(self, address: Address, *, shared: bool = False) -> socket.socket:
        sock = socket.socket(self._family, socket.SOCK_DGRAM)
        level, receive_ecn, _ = ECN_OPTIONS[self._family]
        sock.setsockopt(level, receive_ecn, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, shared)
        sock.setblocking(False)
        sock.bind(address)
        return sock

    def _receive(self, sock: socket.socket) -> tuple[bytes, int, Address]:
        payload, control, _, source = sock.recvmsg(65535, 64)
        ecn = int.from_bytes(control[0][2], sys.byteorder) & 3 if control else 0
        return payload, ecn, (source[0], source[1])

    def _from_client(self, front: socket.socket, server: Address) -> None:
        payload, ecn, client = self._receive(front)
        flow = self._flows.get((client, front)) or self._open_flow(client, front, server)
        # Rebinding on a client's datagram ensures that the server hears of the new address.
        pending = self._network.rebind_after[flow.rebinds :]
        if pending and flow.links[Side.SERVER].carried >= pending[0]:
            flow.rebinds += 1
            host = f"127.0.0.{1 + flow.rebinds}" if self._network.rebind_host else self._host
            flow.back = self._bind((host, 0))
            self._listen_behind(flow)
        self._admit(flow, Side.CLIENT, payload, ecn, flow.back)

    def _from_server(self, flow: Flow, back: socket.socket) -> None:
        payload, ecn, _ = self._receive(back)
        self._admit(flow, Side.SERVER, payload, ecn, back)

    def _open_flow(self, client: Address, front: socket.socket, server: Address) -> Flow:
        number = len(self._flows)
        links = {side: Link(random.Random(f"{self._seed} {number} {side}")) for side in Side}
        flow = Flow(client, front, server, self._bind((self._host, 0)), links, self._now())
        self._flows[client, front] = flow
        self._listen_behind(flow)
        if self._shadowed and number == 0:
            preferred, behind = self._shadowed
            second = self._bind(preferred, shared=True)
            second.connect(client)
            self._selector.register(
                second, selectors.EVENT_READ, partial(self._from_client, second, behind)
            )
        return flow

    def _listen_behind(self, flow: Flow) -> None:
        self._selector.register(
            flow.back, selectors.EVENT_READ, partial(self._from_server, flow, flow.back)
        )

    def _admit(
        self, flow: Flow, sender: Side, payload: bytes, ecn: int, back: socket.socket
    ) -> None:
        now = self._now()
        link = flow.links[sender]
        datagram = Datagram(
            sender, payload, ecn, now, flow.client, address_of(flow.front), address_of(back)
        )
        datagram.fate = self._fate(flow, datagram) if back is flow.back else Fate.STALE_ADDRESS
        link.datagrams += 1
        self.record.append(datagram)
        if datagram.fate is Fate.CORRUPTED:
            payload = corrupt(payload, link.rng)
        elif datagram.fate is not Fate.PASSED:
            return
        link.carried += len(payload)
        link.busy_until = max(link.busy_until, now) + len(payload) / BYTES_PER_SECOND
        due = link.busy_until + self._network.delay
        heapq.heappush(self._in_flight, InFlight(due, next(self._order), flow, datagram, payload))

    def _fate(self, flow: Flow, datagram: Datagram) -> Fate:
        network, now = self._network, datagram.sent
        link, downstream = flow.links[datagram.sender], flow.links[Side.SERVER]
        if len(datagram.payload) > MAX_PAYLOAD[self._family]:
            return Fate.TOO_BIG
        if network.outage_after is not None and downstream.carried >= network.outage_after:
            flow.outage_end = flow.outage_end or now + network.outage_seconds
            if now < flow.outage_end:
                return Fate.BLACK_HOLE
        # A post-quantum ClientHello takes two datagrams.
        first_flight = link.datagrams < 2 and downstream.datagrams == 0
        if datagram.sender is Side.CLIENT and not first_flight and flow.muted < network.mute_client:
            flow.muted += 1
            return Fate.LOST
        if now < flow.started + network.fault_seconds:
            if network.loss and link.strikes(network.loss):
                return Fate.LOST
            if network.corruption and link.strikes(network.corruption):
                return Fate.CORRUPTED
        return Fate.QUEUE_FULL if link.busy_until - now > QUEUE_SECONDS else Fate.PASSED

    def _deliver(self, item: InFlight) -> None:
        flow, datagram = item.flow, item.datagram
        if datagram.sender is Side.CLIENT:
            sock, destination = flow.back, flow.server
            datagram.mapped = address_of(sock)
        else:
            sock, destination = flow.front, flow.client
        level, _, set_ecn = ECN_OPTIONS[self._family]
        mark = (level, set_ecn, datagram.ecn.to_bytes(4, sys.byteorder))
        datagram.delivered = self._now()
        try:
            sock.sendmsg([item.payload], [mark], 0, destination)
        except ConnectionRefusedError:
            datagram.delivered = None  # The client has exited.
