"""aioquic as a peer. The command line is that of the Rust endpoints, described in src/lib.rs."""

import argparse
import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from aioquic.asyncio.client import connect
from aioquic.asyncio.protocol import QuicConnectionProtocol
from aioquic.asyncio.server import serve
from aioquic.h3.connection import ErrorCode, H3Connection
from aioquic.h3.events import DataReceived, HeadersReceived
from aioquic.quic import events
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.packet import QuicProtocolVersion
from aioquic.tls import CipherSuite, SessionTicket

VERSIONS = {"v1": QuicProtocolVersion.VERSION_1, "v2": QuicProtocolVersion.VERSION_2}
REPEATED_FIELD = (b"x-interop", b"the same value on every single message")
MID_TRANSFER = 0.2


class Client(QuicConnectionProtocol):
    def __init__(self, *args: Any, http3: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._http3 = H3Connection(self._quic) if http3 else None
        self._contents: dict[int, bytearray] = defaultdict(bytearray)
        self._waiters: dict[int, asyncio.Future[bytes]] = {}

    async def fetch(self, name: str) -> bytes:
        stream = self._quic.get_next_available_stream_id()
        path = f"/{name}".encode()
        if self._http3:
            head = [(b":method", b"GET"), (b":scheme", b"https"), (b":authority", b"localhost")]
            head += [(b":path", path), REPEATED_FIELD]
            self._http3.send_headers(stream, head, end_stream=True)
        else:
            self._quic.send_stream_data(stream, b"GET %s\r\n" % path, end_stream=True)
        self._transmit_soon()
        self._waiters[stream] = self._loop.create_future()
        return await self._waiters[stream]

    async def wait_closed(self) -> None:
        """Skips the draining period, which can be long and shows nothing."""

    def quic_event_received(self, event: events.QuicEvent) -> None:
        if isinstance(event, events.ConnectionTerminated):
            while self._waiters:
                self._waiters.popitem()[1].set_exception(ConnectionError(event))
        elif self._http3:
            for part in self._http3.handle_event(event):
                if isinstance(part, DataReceived):
                    self._received(part.stream_id, part.data, end=part.stream_ended)
        elif isinstance(event, events.StreamDataReceived):
            self._received(event.stream_id, event.data, end=event.end_stream)

    def _received(self, stream: int, data: bytes, *, end: bool) -> None:
        self._contents[stream] += data
        if end and stream in self._waiters:
            self._waiters.pop(stream).set_result(bytes(self._contents.pop(stream)))


class Server(QuicConnectionProtocol):
    def __init__(self, *args: Any, root: Path, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._root = root
        self._http3: H3Connection | None = None
        self._requests: dict[int, bytes] = defaultdict(bytes)

    def transmit(self) -> None:
        # aioquic drops a handshake after 10 s, which heavy loss can take, and has no setting.
        self._quic._handshake_deadline = None
        super().transmit()

    def quic_event_received(self, event: events.QuicEvent) -> None:
        if isinstance(event, events.ProtocolNegotiated) and event.alpn_protocol == "h3":
            self._http3 = H3Connection(self._quic)
        if self._http3:
            for part in self._http3.handle_event(event):
                if isinstance(part, HeadersReceived):
                    body = self._file(dict(part.headers)[b":path"])
                    self._http3.send_headers(part.stream_id, [(b":status", b"200"), REPEATED_FIELD])
                    self._http3.send_data(part.stream_id, body, end_stream=True)
        elif isinstance(event, events.StreamDataReceived):
            self._requests[event.stream_id] += event.data
            if event.end_stream and (request := self._requests.pop(event.stream_id)):
                body = self._file(request.split()[1])
                self._quic.send_stream_data(event.stream_id, body, end_stream=True)

    def _file(self, path: bytes) -> bytes:
        return (self._root / Path(path.decode()).name).read_bytes()


def configure(options: argparse.Namespace) -> QuicConfiguration:
    config = QuicConfiguration(
        is_client=options.role == "client", alpn_protocols=["h3" if options.http3 else "hq-interop"]
    )
    if options.chacha20:
        config.cipher_suites = [CipherSuite.CHACHA20_POLY1305_SHA256]
    if options.versions:
        config.supported_versions = [VERSIONS[name] for name in options.versions.split(",")]
        if VERSIONS["v1"] in config.supported_versions and config.is_client:
            config.original_version = VERSIONS["v1"]
    if key_log := os.environ.get("SSLKEYLOGFILE"):
        config.secrets_log_file = Path(key_log).open("a")  # noqa: SIM115 (lives until exit)
    return config


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


async def run_client(options: argparse.Namespace) -> None:
    config = configure(options)
    config.server_name = "localhost"
    config.load_verify_locations(options.ca)
    tickets: list[SessionTicket] = []

    @asynccontextmanager
    async def session() -> AsyncIterator[Client]:
        async with connect(
            *options.connect,
            configuration=config,
            create_protocol=partial(Client, http3=options.http3),
            session_ticket_handler=tickets.append,
            wait_connected=not (options.early_data and tickets),
        ) as client:
            assert isinstance(client, Client)
            yield client
            client.close(ErrorCode.H3_NO_ERROR if options.http3 else 0)

    async def download(client: Client, names: list[str]) -> None:
        files = await asyncio.gather(*map(client.fetch, names))
        for name, contents in zip(names, files, strict=True):
            (options.out / name).write_bytes(contents)

    async def on_new_connection(names: list[str]) -> None:
        async with session() as client:
            await download(client, names)

    first, rest = options.names[:1], options.names[1:]
    if options.plan == "together":
        await on_new_connection(options.names)
    elif options.plan == "separate":
        await asyncio.gather(*(on_new_connection([name]) for name in options.names))
    elif options.plan == "resume":
        await on_new_connection(first)
        config.session_ticket = tickets[-1]
        await on_new_connection(rest)
    else:
        async with session() as client:
            await download(client, first)
            if options.plan == "key-update":
                asyncio.get_running_loop().call_later(MID_TRANSFER, client.request_key_update)
            await download(client, rest)


async def run_server(options: argparse.Namespace) -> None:
    config = configure(options)
    config.load_cert_chain(options.cert, options.key)
    tickets: dict[bytes, SessionTicket] = {}
    await serve(
        *options.listen,
        configuration=config,
        create_protocol=partial(Server, root=options.root),
        session_ticket_fetcher=lambda label: tickets.pop(label, None),
        session_ticket_handler=lambda ticket: tickets.update({ticket.ticket: ticket}),
        retry=options.retry,
    )
    await asyncio.Future()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--http3", "--chacha20", "--early-data"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--versions")
    roles = parser.add_subparsers(dest="role", required=True)
    client = roles.add_parser("client")
    client.add_argument("--connect", type=address, required=True)
    client.add_argument("--ca", required=True)
    client.add_argument("--out", type=Path, required=True)
    plans = ["together", "separate", "resume", "warm-up", "key-update"]
    client.add_argument("--plan", choices=plans, required=True)
    client.add_argument("names", nargs="+")
    server = roles.add_parser("server")
    server.add_argument("--listen", type=address, required=True)
    for flag in ("--cert", "--key", "--root"):
        server.add_argument(flag, type=Path, required=True)
    server.add_argument("--retry", action="store_true")
    return parser.parse_args()


if __name__ == "__main__":
    parsed = parse_options()
    asyncio.run(run_client(parsed) if parsed.role == "client" else run_server(parsed))
