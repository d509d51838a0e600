"""The rows of the matrix: the QUIC interop runner's cases under its names, then our own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from . import browser, checks, multipath
from .relay import Fate, Network

KB = 1 << 10
MB = 1 << 20


class Plan(StrEnum):
    """How a client goes about its downloads. See `Plan` in src/lib.rs."""

    TOGETHER = "together"
    SEPARATE = "separate"
    RESUME = "resume"
    WARM_UP = "warm-up"
    KEY_UPDATE = "key-update"
    MIGRATE = "migrate"
    ABANDON = "abandon"


@dataclass(frozen=True)
class Case:
    name: str
    sizes: list[int]
    check: Callable[[checks.Evidence], None]
    network: Network = field(default_factory=Network)
    plan: Plan = Plan.TOGETHER
    host: str = "127.0.0.1"
    name_length: int = 12
    certificate_padding: int = 0
    http3: bool = False
    chacha20: bool = False
    early_data: bool = False
    retry: bool = False
    preferred_address: bool = False
    # The client opens a second path, if `backup` as one.
    multipath: bool = False
    backup: bool = False
    # The client opens in v1 and offers another version (RFC 9368).
    negotiate: bool = False
    # Ebbtide's end is the `ebbtide` command, not the libraries' endpoint.
    tool: bool = False
    # The path for a browser to open, in place of downloads.
    browse: str | None = None

    @property
    def connections(self) -> int:
        return {Plan.SEPARATE: len(self.sizes), Plan.RESUME: 2}.get(self.plan, 1)


# Back-off is exponential, so endless heavy loss would now and then outlast any timeout.
# A handshake that has deadlocked stays so after the faults end, and still fails.
HEAVY_FAULT_SECONDS = 5.0
REBINDS = (300 * KB, 600 * KB)
WEB_PAGE = [5 * KB, 10 * KB, 500 * KB]
# More requests than may be open at once, so that some follow the peer's SETTINGS.
MANY_REQUESTS = [32] * 400

CASES = [
    Case("handshake", [KB], checks.handshake),
    # The largest file exceeds every stack's first stream window but ngtcp2's.
    Case("transfer", [MB // 2, MB, 2 * MB], checks.transfer),
    Case("longrtt", [KB], checks.long_rtt, Network(delay=0.75)),
    Case("chacha20", [MB // 2], checks.chacha20, chacha20=True),
    Case("multiplexing", [32] * 1999, checks.multiplexing),
    Case("retry", [10 * KB], checks.retry, retry=True),
    Case("resumption", [5 * KB, 10 * KB], checks.resumption, plan=Plan.RESUME),
    Case(
        "zerortt",
        [32] * 40,
        checks.zero_rtt,
        Network(delay=0.25),
        Plan.RESUME,
        name_length=250,
        early_data=True,
    ),
    Case("http3", WEB_PAGE, checks.http3, http3=True),
    Case(
        "blackhole",
        [MB],
        partial(checks.transfer_suffered, Fate.BLACK_HOLE),
        Network(outage_after=300 * KB),
    ),
    Case("keyupdate", [KB, MB], checks.key_update, plan=Plan.KEY_UPDATE),
    # The second request follows the handshake, so it is marked and has to be acknowledged.
    Case("ecn", [KB, 100 * KB], checks.ecn, plan=Plan.WARM_UP),
    Case(
        "amplificationlimit",
        [5 * KB],
        checks.amplification_limit,
        Network(mute_client=6),
        certificate_padding=14 * KB,
    ),
    Case(
        "handshakeloss",
        [KB] * 50,
        partial(checks.handshakes_suffered, Fate.LOST),
        Network(loss=0.3, fault_seconds=HEAVY_FAULT_SECONDS),
        Plan.SEPARATE,
    ),
    Case("transferloss", [MB], partial(checks.transfer_suffered, Fate.LOST), Network(loss=0.02)),
    Case(
        "handshakecorruption",
        [KB] * 50,
        partial(checks.handshakes_suffered, Fate.CORRUPTED),
        Network(corruption=0.3, fault_seconds=HEAVY_FAULT_SECONDS),
        Plan.SEPARATE,
    ),
    Case(
        "transfercorruption",
        [MB],
        partial(checks.transfer_suffered, Fate.CORRUPTED),
        Network(corruption=0.02),
    ),
    Case("ipv6", [5 * KB, 10 * KB], checks.ipv6, host="::1"),
    Case("v2", [KB], checks.compatible_negotiation, negotiate=True),
    Case("rebind-port", [MB], checks.rebind_port, Network(rebind_after=REBINDS)),
    Case(
        "rebind-addr", [MB], checks.rebind_address, Network(rebind_after=REBINDS, rebind_host=True)
    ),
    Case("connectionmigration", [MB], checks.preferred_address, preferred_address=True),
    Case("activemigration", [KB, MB], checks.migration, plan=Plan.MIGRATE),
    Case("multipath", [2 * MB], multipath.both_carry_data, multipath=True),
    Case("multipath-loss", [MB], multipath.loss, Network(loss=0.02), multipath=True),
    Case(
        "multipath-keyupdate",
        [KB, 2 * MB],
        multipath.key_update,
        plan=Plan.KEY_UPDATE,
        multipath=True,
    ),
    Case("multipath-abandon", [KB, 2 * MB], multipath.abandon, plan=Plan.ABANDON, multipath=True),
    Case(
        "multipath-backup",
        [KB, MB],
        multipath.backup,
        plan=Plan.WARM_UP,
        multipath=True,
        backup=True,
    ),
    Case("qpack", MANY_REQUESTS, checks.dynamic_qpack, plan=Plan.WARM_UP, http3=True),
    Case(
        "http3loss",
        [20 * KB] * 40,
        partial(checks.transfer_suffered, Fate.LOST),
        Network(loss=0.05),
        http3=True,
    ),
    Case("tshark", [KB], checks.wireshark),
    Case("tool-http3", WEB_PAGE, checks.http3, http3=True, tool=True),
    Case("tool-qpack", MANY_REQUESTS, checks.dynamic_qpack, http3=True, tool=True),
    Case("browser-listing", WEB_PAGE, browser.check_listing, http3=True, tool=True, browse=""),
    Case(
        "browser-page",
        [4 * KB] * 80,
        browser.check_page,
        http3=True,
        tool=True,
        browse=browser.PAGE,
        certificate_padding=2 * KB,
    ),
]
