"""iperf3 through `ebbtide vpn` and through wireguard-go, on one unshaped veth pair."""

import argparse
import json
import socket
import sys
import time
from pathlib import Path

from .flows import PORT
from .host import Host, LabError
from .measures import Median
from .topology import Network
from .tunnels import HUB_IP, Tool

GOAL = 1.2
RIVAL, OURS, PSP = "wireguard-go", "Ebbtide", "Ebbtide, PSP"
SERVER_IP, CLIENT_IP = "192.0.2.1", "192.0.2.2"
# The private and public keys of RFC 7748, section 6.1.
ALICE = (
    "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a",
    "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a",
)
BOB = (
    "5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb",
    "de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f",
)


def direct_link() -> Network:
    """With veth's defaults: an MTU of 1500, and every offload."""
    client, server = Host.create("client"), Host.create("server")
    client.ip("link add wire type veth peer name wire netns server")
    for host, address in (client, CLIENT_IP), (server, SERVER_IP):
        host.ip(f"address add {address}/24 dev wire", "link set wire up")
    return Network(client, server, [])


def start_wireguard(program: Path, network: Network) -> str:
    """With its defaults. Returns the server's address inside the tunnel."""
    ends = [(network.server, 1, ALICE, BOB, CLIENT_IP), (network.client, 2, BOB, ALICE, SERVER_IP)]
    for host, number, (private, _), (_, public), peer in ends:
        name = f"wg{number}"
        host.start([program, "-f", name], sys.stderr.buffer)
        settings = {
            "set": 1,
            "private_key": private,
            "listen_port": 51820,
            "public_key": public,
            "endpoint": f"{peer}:51820",
            "allowed_ip": "10.88.0.0/24",
        }
        request = "".join(f"{key}={value}\n" for key, value in settings.items()) + "\n"
        with socket.socket(socket.AF_UNIX) as control:
            deadline = time.monotonic() + 10
            while control.connect_ex(f"/run/wireguard/{name}.sock") and time.monotonic() < deadline:
                time.sleep(0.05)
            control.sendall(request.encode())
            if not control.recv(100).startswith(b"errno=0"):
                raise LabError("wireguard-go refused its settings")
        host.ip(f"address add 10.88.0.{number}/24 dev {name}", f"link set {name} up")
        if "tcp-segmentation-offload: on" not in host.run(["ethtool", "-k", name]):
            raise LabError("this wireguard-go has no offloads; build a current one")
    return "10.88.0.1"


def start_ebbtide(tool: Tool, network: Network, with_psp: bool) -> dict[str, str]:
    """Returns the server's address inside each tunnel."""
    tunnels: list[tuple[str, str, list[str], list[str]]] = [(OURS, HUB_IP, [], [])]
    if with_psp:
        tunnels.append((PSP, "10.78.0.1", ["--psp"], ["--transport=psp"]))
    for n, (_, hub, server_flags, client_flags) in enumerate(tunnels):
        serve = ["vpn", "--serve", f"--subnet={hub}/24", f"--listen={SERVER_IP}:{PORT + n}"]
        server = tool.start(network.server, *serve, *server_flags)
        tool.join(network.client, server, "vpn", *client_flags)
    return {name: hub for name, hub, _, _ in tunnels}


def iperf(network: Network, address: str, seconds: int, download: bool) -> float:
    """Gbit/s at the receiver of one TCP stream."""
    server = network.server.start(["iperf3", "-s", "-1", "--forceflush"], sys.stderr.buffer)
    assert server.stdout
    server.stdout.readline()
    flags = ["--json", f"--time={seconds}", *(["--reverse"] if download else [])]
    report = json.loads(network.client.run(["iperf3", "-c", address, *flags]))
    server.communicate()
    return float(report["end"]["sum_received"]["bits_per_second"]) / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/lab/vpn speed", description=__doc__)
    parser.add_argument("ebbtide", type=Path)
    parser.add_argument("wireguard_go", type=Path)
    parser.add_argument("--rounds", type=int, default=16, help="default: 16")
    parser.add_argument("--seconds", type=int, default=2, help="of each run (default: 2)")
    parser.add_argument("--psp", action="store_true", help="measure PSP tunnel mode too")
    options = parser.parse_args()

    network = direct_link()
    tool = Tool(options.ebbtide.resolve(), Path("/run"), sys.stderr.buffer)
    addresses = start_ebbtide(tool, network, options.psp)
    addresses[RIVAL] = start_wireguard(options.wireguard_go.resolve(), network)
    names = list(addresses)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(options.rounds):
        # Each round starts with another tunnel, and every other pair of rounds downloads.
        for name in names[number % len(names) :] + names[: number % len(names)]:
            rates[name].append(iperf(network, addresses[name], options.seconds, number % 4 > 1))

    ratios = {name: Median.of_ratios(rates[name], rates[RIVAL]) for name in names}
    for name in names:
        rate, ratio = Median.of(rates[name]).show(2), ratios[name].show(2)
        print(f"{name:14}{rate} Gbit/s" + f", {ratio} times {RIVAL}" * (name != RIVAL))
    met = ratios[OURS].value >= GOAL
    print(f"{'ok' if met else 'MISSED'}: wanted at least {GOAL} times")
    return 0 if met else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LabError as error:
        sys.exit(str(error))
