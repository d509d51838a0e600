"""One end of an endless download over TCP with the kernel's CUBIC: PORT (serve | get ADDRESS)."""

import socket
import sys


def main() -> None:
    port, role, *address = sys.argv[1:]
    with socket.socket() as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
        if role == "serve":
            sock.bind(("", int(port)))
            sock.listen()
            print("listening", flush=True)
            connection, zeros = sock.accept()[0], bytes(1 << 20)
            while True:
                connection.sendall(zeros)
        sock.connect((address[0], int(port)))
        while chunk := sock.recv(1 << 16, socket.MSG_WAITALL):
            # Only its timing matters, so a line stands in for the data.
            print(len(chunk), flush=True)


if __name__ == "__main__":
    main()
