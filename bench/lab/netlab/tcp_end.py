"""One end of a download: (tcp | mptcp) CONGESTION PORT (serve FILE | get ADDRESS | time ADDRESS).

`time` writes one byte before it connects, so that the interpreter's start can be left out.
"""

import socket
import sys
from pathlib import Path

PROTOCOLS = {"tcp": socket.IPPROTO_TCP, "mptcp": socket.IPPROTO_MPTCP}


def serve(listener: socket.socket, port: int, file: Path) -> None:
    contents = file.read_bytes()
    listener.bind(("", port))
    listener.listen()
    print("listening", flush=True)
    connection, _ = listener.accept()
    connection.sendall(contents)
    connection.shutdown(socket.SHUT_WR)
    # The kernel gives up sooner on the data of a socket that has been closed.
    connection.recv(1)


def get(connection: socket.socket, port: int, address: str) -> None:
    connection.connect((address, port))
    while chunk := connection.recv(1 << 18):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def main() -> None:
    protocol, congestion, port, role, argument = sys.argv[1:]
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, PROTOCOLS[protocol]) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, congestion.encode())
        if role == "serve":
            serve(sock, int(port), Path(argument))
        else:
            print(end="." if role == "time" else "", flush=True)
            get(sock, int(port), argument)


if __name__ == "__main__":
    main()
