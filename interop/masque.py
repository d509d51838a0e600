"""Has aioquic open TCP and UDP tunnels through `ebbtide serve` on loopback: masque.py EBBTIDE."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from aioquic.asyncio.client import connect
from aioquic.asyncio.protocol import QuicConnectionProtocol
from aioquic.h3.connection import H3_ALPN, H3Connection
from aioquic.h3.events import DatagramReceived, DataReceived, H3Event, HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.events import QuicEvent

TOKEN = "a-token-for-the-test"


class Client(QuicConnectionProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # That is how aioquic comes to offer HTTP datagrams.
        self.http = H3Connection(self._quic, enable_webtransport=True)
        self.events: asyncio.Queue[H3Event] = asyncio.Queue()

    def quic_event_received(self, event: QuicEvent) -> None:
        for happened in self.http.handle_event(event):
            self.events.put_nowait(happened)

    async def next(self) -> H3Event:
        self.transmit()
        return await self.events.get()

    async def tunnel(self, fields: dict[str, str]) -> int:
        stream = self._quic.get_next_available_stream_id()
        fields = {":method": "CONNECT", **fields, "proxy-authorization": f"Bearer {TOKEN}"}
        self.http.send_headers(stream, [(k.encode(), v.encode()) for k, v in fields.items()])
        response = await self.next()
        assert isinstance(response, HeadersReceived), response
        assert (b":status", b"200") in response.headers, response
        return stream


def listening(kind: socket.SocketKind) -> socket.socket:
    target = socket.socket(socket.AF_INET, kind)
    target.bind(("127.0.0.1", 0))
    target.setblocking(False)
    return target


async def check_tcp(client: Client, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    stream = await client.tunnel({":authority": f"127.0.0.1:{target.getsockname()[1]}"})
    client.http.send_data(stream, b"question", end_stream=True)
    client.transmit()
    with (await loop.sock_accept(target))[0] as far:
        assert [await loop.sock_recv(far, 100) for _ in range(2)] == [b"question", b""]
        far.send(b"answer")
    answer, ended = b"", False
    while not ended:
        event = await client.next()
        assert isinstance(event, DataReceived), event
        answer, ended = answer + event.data, event.stream_ended
    assert answer == b"answer"


async def check_udp(client: Client, target: socket.socket, authority: str) -> None:
    path = f"/.well-known/masque/udp/127.0.0.1/{target.getsockname()[1]}/"
    request = {":protocol": "connect-udp", ":scheme": "https", ":authority": authority}
    stream = await client.tunnel({**request, ":path": path, "capsule-protocol": "?1"})
    client.http.send_datagram(stream, b"\0question")
    client.transmit()
    question, sender = await asyncio.get_running_loop().sock_recvfrom(target, 100)
    assert question == b"question"
    target.sendto(b"answer", sender)
    while not isinstance(event := await client.next(), DatagramReceived):
        pass
    assert (event.stream_id, event.data) == (stream, b"\0answer")


async def main(ebbtide: Path, home: Path) -> None:
    tcp, udp = listening(socket.SOCK_STREAM), listening(socket.SOCK_DGRAM)
    tcp.listen()
    (home / "token").write_text(TOKEN)
    subprocess.run([ebbtide, "cert", "-q"], cwd=home, check=True, stdout=subprocess.DEVNULL)
    flags = "--listen 127.0.0.1:0 --cert cert.pem --key key.pem --token-file token --json -q"
    allow = [f"--allow=127.0.0.1:{target.getsockname()[1]}" for target in (tcp, udp)]
    command = [str(ebbtide), "serve", *flags.split(), *allow]
    with subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            authority = json.loads(server.stdout.readline())["listen"][0]
            config = QuicConfiguration(alpn_protocols=H3_ALPN, max_datagram_frame_size=65535)
            config.load_verify_locations(str(home / "cert.pem"))
            host, port = authority.split(":")
            dial = connect(host, int(port), configuration=config, create_protocol=Client)
            async with asyncio.timeout(120), dial as client:
                assert isinstance(client, Client)
                await check_tcp(client, tcp)
                await check_udp(client, udp, authority)
        finally:
            server.kill()
    print("ok: CONNECT and CONNECT-UDP with aioquic")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(Path(sys.argv[1]).resolve(), Path(folder)))
