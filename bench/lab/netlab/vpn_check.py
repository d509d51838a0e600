"""Tests of `ebbtide vpn` that need TUN devices and routes. Each builds a network of its own.

one, two ─ router ─ server ─ office
"""

import json
import random
import re
import signal
import subprocess
import sys
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from .flows import PORT
from .host import Host, run
from .tunnels import HUB_IP, HUB_IP6, SUBNETS, TCP_PORT, End, Tool, tcp_end

SERVER_IP, OFFICE_IP = "192.168.3.2", "192.168.4.2"
GUIDE = Path(__file__).parents[3] / "docs/vpn.md"
# It only keeps a hang from lasting for ever.
DEADLINE_SECONDS = 120


def wait_for(what: str, check: Callable[[], bool]) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not check():
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.05)


def ping(host: Host, address: str, size: int = 100) -> str:
    """What one echo request of `size` bytes in all, not to be fragmented, comes to."""
    data = size - (48 if ":" in address else 28)
    return host.run(["sh", "-c", f"ping -n -c 1 -W 0.5 -M do -s {data} {address} 2>&1 || true"])


def reaches(host: Host, address: str, size: int = 100) -> None:
    wait_for(f"an echo from {address}", lambda: " 1 received" in ping(host, address, size))


def rule(hook: str, text: str) -> str:
    return f"table inet test {{ chain only {{ type filter hook {hook} priority 0; {text}; }}; }}"


def join(near: Host, far: Host, subnet: int) -> None:
    """`far` is the gateway, and names its end after `near`."""
    near.ip(f"link add eth0 type veth peer name {near.name} netns {far.name}")
    far.ip(f"address add 192.168.{subnet}.1/24 dev {near.name}", f"link set {near.name} up")
    near.ip("link set eth0 addrgenmode none", f"address add 192.168.{subnet}.2/24 dev eth0")
    near.ip("link set eth0 up", f"route add default via 192.168.{subnet}.1")


class VpnTest(unittest.TestCase):
    binary: Path

    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(TemporaryDirectory(dir="/run")))
        log = self.enterContext((self.scratch / "log").open("ab"))
        self.tool = Tool(self.binary, self.scratch, log)
        self.one, self.two, self.server = map(Host.create, ["one", "two", "server"])
        self.router = Host.create("router", forwards=True)
        for subnet, host in enumerate([self.one, self.two, self.server], 1):
            join(host, self.router, subnet)
        self.addCleanup(run, ["ip", "-all", "netns", "delete"])

    def said(self) -> str:
        return (self.scratch / "log").read_text()

    def own(self, process: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def serve(self, *flags: str) -> End:
        listen = f"--listen={SERVER_IP}:{PORT}"
        self.hub = self.tool.start(self.server, "vpn", "--serve", *SUBNETS, listen, *flags)
        self.own(self.hub.process)
        return self.hub

    def client(self, host: Host, *flags: str) -> End:
        end = self.tool.join(host, self.hub, "vpn", *flags)
        self.own(end.process)
        return end

    def download(self, by: Host, source: Host, address: str, midway: Callable[[], object]) -> None:
        """More than the buffers hold, so that most of it moves after `midway`."""
        file, content = self.scratch / "file", random.Random(0).randbytes(16_000_000)
        file.write_bytes(content)
        server = self.own(source.start(tcp_end("cubic", TCP_PORT, "serve", file), self.tool.log))
        assert server.stdout
        server.stdout.readline()
        get = ["timeout", str(DEADLINE_SECONDS), *tcp_end("cubic", TCP_PORT, "get", address)]
        client = self.own(by.start(list(get), self.tool.log))
        assert client.stdout
        first = client.stdout.read(100_000)
        midway()
        self.assertTrue(first + client.stdout.read() == content, self.said())

    def test_clients_reach_the_server_and_each_other(self) -> None:
        self.serve()
        self.client(self.one)
        addresses = self.client(self.two).ready["addresses"]
        self.assertEqual(addresses, ["10.77.0.3", "fd00:77::3"])
        for address in [HUB_IP, HUB_IP6, *addresses]:
            reaches(self.one, address, 1400)
        self.download(self.one, self.two, addresses[0], lambda: None)

    def test_a_client_cannot_use_anothers_address(self) -> None:
        hub = self.serve()
        self.client(self.one)
        self.client(self.two)
        self.two.ip(
            "address add 10.77.0.2/32 dev ebbtide0", "address del 10.77.0.3/32 dev ebbtide0"
        )

        def is_counted() -> bool:
            self.assertIn(" 0 received", ping(self.two, HUB_IP))
            hub.process.send_signal(signal.SIGUSR1)
            return "from a wrong source" in self.said()

        wait_for("the count", is_counted)
        reaches(self.one, HUB_IP)

    def test_a_full_tunnel_works_by_the_guide_and_leaves_nothing_behind(self) -> None:
        office = Host.create("office")
        join(office, self.server, 4)
        # Without NAT, it could not answer.
        office.ip("route del default")
        rules = re.search(r"```nft\n(.*?)```", GUIDE.read_text(), re.DOTALL)
        assert rules
        self.server.nft(rules[1].replace("10.7.", "10.77.").replace("eth0", "office"))
        self.server.sysctl({"ipv4/ip_forward": 1})
        self.one.sysctl({"ipv4/conf/all/rp_filter": 1})
        self.serve()

        def state() -> str:
            return self.one.run(["sh", "-c", "ip -br link; ip rule; ip route show table all"])

        wait_for("the link", lambda: "NO-CARRIER" not in state() and "linkdown" not in state())
        for ending in signal.SIGTERM, signal.SIGKILL:
            before = state()
            end = self.client(self.one, "--route=0.0.0.0/0", "--route=::/0")
            reaches(self.one, OFFICE_IP)
            for address, device in (SERVER_IP, "eth0"), ("192.168.3.3", "ebbtide0"):
                self.assertIn(f"dev {device}", self.one.run(["ip", "route", "get", address]))
            end.process.send_signal(ending)
            self.assertEqual(end.process.wait(), 0 if ending == signal.SIGTERM else -ending)
            self.assertEqual(state(), before)

    def test_a_path_that_narrows_stops_nothing(self) -> None:
        self.serve()
        self.client(self.one)
        reaches(self.one, HUB_IP, 1400)
        narrow = [f"link set {device} mtu 1280" for device in ("one", "server")]

        def shrink() -> None:
            self.router.ip(*narrow)
            self.one.ip("link set eth0 mtu 1280")
            self.server.ip("link set eth0 mtu 1280")

        self.download(self.one, self.server, HUB_IP, shrink)
        wait_for("packet too big", lambda: "mtu=1280" in ping(self.one, HUB_IP6, 1400))
        reaches(self.one, HUB_IP6, 1280)

    def test_a_download_goes_on_over_tcpls_when_udp_is_blocked(self) -> None:
        self.serve()
        self.client(self.one, "--route=0.0.0.0/0")
        block = rule("forward", "ip protocol udp drop")
        self.download(self.one, self.server, HUB_IP, lambda: self.router.nft(block))
        self.assertIn("carrying on over TCPLS", self.said())

    def test_a_client_keeps_its_address_when_the_server_restarts(self) -> None:
        hub = self.serve()
        first = self.client(self.one)
        self.client(self.two)
        for end in first, hub:
            end.process.terminate()
            self.assertEqual(end.process.wait(), 0)
        self.serve()
        reaches(self.server, "10.77.0.3")

    def test_psp_carries_a_download_across_a_change_of_address(self) -> None:
        self.serve("--psp", "--psp-port=1000")
        self.assertEqual(self.client(self.one, "--transport=psp").ready["transport"], "psp")
        self.one.nft(rule("input", "udp sport 1000 counter"))
        move = ["address flush dev eth0", "address add 192.168.1.77/24 dev eth0"]
        move.append("route add default via 192.168.1.1")
        self.download(self.one, self.server, HUB_IP, lambda: self.one.ip(*move))
        carried = re.search(r"bytes (\d+)", self.one.run(["nft", "list", "ruleset"]))
        assert carried
        self.assertGreater(int(carried[1]), 14_000_000)

    def test_fec_repairs_what_a_lossy_path_drops(self) -> None:
        fec = "--plugin=fec:protect=all"
        self.serve(fec)
        self.client(self.one, fec)
        reaches(self.one, HUB_IP)
        every_20th = "iifname one meta length > 1000 numgen inc mod 20 == 0 drop"
        self.router.nft(rule("forward", every_20th))
        pings = f"ping -n -q -c 200 -i 0.01 -W 2 -s 1100 {HUB_IP} || true"
        received = re.search(r"(\d+) received", self.one.run(["sh", "-c", pings]))
        assert received
        # Without repair, ten are lost.
        self.assertGreater(int(received[1]), 195)

    def test_each_mistake_gets_one_clear_line(self) -> None:
        pin = self.serve().ready["pin"]
        vpn = self.tool.command("vpn", f"{SERVER_IP}:{PORT}", f"--pin={pin}")
        (self.scratch / "wrong").write_text("wrong")
        wrong = [self.scratch / "wrong" if word == self.scratch / "token" else word for word in vpn]
        again = self.tool.command("vpn", "--serve", SUBNETS[0], f"--listen={SERVER_IP}:{PORT}")
        for host, command, kind, remedy in [
            (self.one, ["setpriv", "--bounding-set=-net_admin", *vpn], "device", "CAP_NET_ADMIN"),
            (self.one, [*vpn, "--interface=eth0"], "device", "--interface"),
            (self.one, wrong, "unauthorized", "--token-file"),
            (self.server, again, "listen", "--listen"),
        ]:
            process = self.own(host.start(list(command), self.tool.log))
            self.assertEqual(json.loads(process.communicate()[0])["error"]["kind"], kind)
            self.assertEqual(process.returncode, 1)
            self.assertRegex(self.said().splitlines()[-1], f"^error: .*; .*{remedy}")
            self.assertNotIn("ebbtide0", self.one.run(["ip", "link"]))


if __name__ == "__main__":
    VpnTest.binary = Path(sys.argv.pop(1)).resolve()
    unittest.main()
