"""How to start each QUIC stack in each role, and which cases it cannot take part in."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from . import browser
from .cases import Case, Plan
from .identity import Identity
from .keys import Version
from .relay import Address, Side

Command = list[str | Path]


@dataclass(frozen=True)
class Stage:
    """Everything that a stack needs to play its part in one case."""

    case: Case
    binaries: Path
    folder: Path
    identity: Identity
    names: list[str]
    server: Address
    preferred: Address
    relay: Address
    second_relay: Address
    # Empty for a side that keeps its default.
    versions: dict[Side, tuple[Version, ...]]

    @property
    def root(self) -> Path:
        return self.folder / "www"

    @property
    def downloads(self) -> Path:
        return self.folder / "downloads"


def authority(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def flags(**settings: bool) -> Command:
    return [f"--{name.replace('_', '-')}" for name, on in settings.items() if on]


class Stack(ABC):
    name: str
    ours = False
    only_http3 = False
    multipath = False

    def supports(self, case: Case, side: Side) -> bool:
        return True

    def server(self, stage: Stage, *, http3: bool) -> Command:
        raise TypeError(f"{self.name} is only a client")

    @abstractmethod
    def client(self, stage: Stage, *, http3: bool) -> list[list[Command]]:
        """Rounds to run one after another, each of commands to run at once."""

    def behind_preferred(self, stage: Stage) -> Address:
        """Where this server takes what is sent to its preferred address."""
        return stage.preferred


class Endpoint(Stack):
    """A stack behind the command line of src/lib.rs."""

    def program(self, stage: Stage) -> Command:
        return [stage.binaries / f"{self.name}-endpoint"]

    def server(self, stage: Stage, *, http3: bool) -> Command:
        command = self._start(stage, Side.SERVER, http3=http3)
        command += ["--listen", authority(stage.server), "--root", stage.root]
        command += ["--cert", stage.identity.certificate, "--key", stage.identity.key]
        if stage.case.preferred_address:
            command += ["--preferred-address", authority(stage.preferred)]
        return command + flags(retry=stage.case.retry)

    def client(self, stage: Stage, *, http3: bool) -> list[list[Command]]:
        command = self._start(stage, Side.CLIENT, http3=http3)
        command += ["--connect", authority(stage.relay), "--ca", stage.identity.authority]
        if stage.case.multipath:
            command += ["--second-path", authority(stage.second_relay)]
            command += flags(backup=stage.case.backup)
        return [[[*command, "--out", stage.downloads, "--plan", stage.case.plan, *stage.names]]]

    def _start(self, stage: Stage, side: Side, *, http3: bool) -> Command:
        case = stage.case
        command = self.program(stage)
        command += flags(http3=http3, chacha20=case.chacha20, early_data=case.early_data)
        if stage.versions[side]:
            command += ["--versions", ",".join(map(str, stage.versions[side]))]
        return [*command, side.value]


class Ebbtide(Endpoint):
    name = "ebbtide"
    ours = True
    multipath = True


class Tool(Stack):
    """`ebbtide serve` and `ebbtide get`."""

    name = "ebbtide"
    ours = True

    def server(self, stage: Stage, *, http3: bool) -> Command:
        command: Command = [stage.binaries / "ebbtide", "serve", stage.root]
        command += ["--cert", stage.identity.certificate, "--key", stage.identity.key]
        return [*command, "--listen", authority(stage.server)]

    def client(self, stage: Stage, *, http3: bool) -> list[list[Command]]:
        command: Command = [stage.binaries / "ebbtide", "get", "--timeout", "60"]
        command += ["--cacert", stage.identity.authority]
        for version in stage.versions[Side.CLIENT]:
            command += ["--transport", str(version)]
        return [[command + [f"https://{authority(stage.relay)}/{name}" for name in stage.names]]]


class Quinn(Endpoint):
    name = "quinn"

    def supports(self, case: Case, side: Side) -> bool:
        ignores_offer = case.preferred_address and side is Side.CLIENT
        return not (case.http3 or case.negotiate or ignores_offer)

    def behind_preferred(self, stage: Stage) -> Address:
        return stage.server  # A quinn endpoint has one socket.


class Noq(Endpoint):
    name = "noq"
    multipath = True
    # Those of quinn's cases in which negotiating multipath changes something.
    SINGLE_PATH = ("transfer", "zerortt", "keyupdate", "ecn", "rebind-port", "activemigration")

    def supports(self, case: Case, side: Side) -> bool:
        return case.multipath or case.name in self.SINGLE_PATH


class Aioquic(Endpoint):
    name = "aioquic"

    def supports(self, case: Case, side: Side) -> bool:
        if side is Side.CLIENT:
            return case.name != "ecn" and case.plan is not Plan.MIGRATE
        return case.name != "ecn" and not case.preferred_address

    def program(self, stage: Stage) -> Command:
        return [sys.executable, Path(__file__).parent.parent / "aioquic_endpoint.py"]


class Quiceh(Endpoint):
    name = "quiceh"

    def supports(self, case: Case, side: Side) -> bool:
        if case.negotiate or case.preferred_address or case.plan is Plan.MIGRATE:
            return False
        if side is Side.CLIENT and (case.chacha20 or case.plan is Plan.KEY_UPDATE):
            return False
        # A damaged header can make it wipe stored data, and deliver the zeros.
        if side is Side.CLIENT and case.name == "transfercorruption":
            return False
        # After a rebinding its server often stops sending for good, to its own client too.
        if side is Side.SERVER and case.network.rebind_after:
            return False
        return case.name not in ("ecn", "qpack", "tool-qpack")


class Ngtcp2(Stack):
    name = "ngtcp2"
    only_http3 = True
    PATIENCE = ("--quiet", "--timeout=60s", "--handshake-timeout=60s")

    def supports(self, case: Case, side: Side) -> bool:
        return not case.negotiate  # Its v2 is an incompatible draft.

    def server(self, stage: Stage, *, http3: bool) -> Command:
        command: Command = ["/usr/sbin/gtlsserver", *self.PATIENCE, "--htdocs", stage.root]
        command += flags(validate_addr=stage.case.retry)
        if stage.case.preferred_address:
            command += ["--preferred-ipv4-addr", authority(stage.preferred)]
        host, port = stage.server
        return [*command, host, str(port), stage.identity.key, stage.identity.certificate]

    def client(self, stage: Stage, *, http3: bool) -> list[list[Command]]:
        case, names = stage.case, stage.names
        command: Command = ["gtlsclient", *self.PATIENCE, "--exit-on-all-streams-close"]
        command += ["--download", stage.downloads, *flags(disable_early_data=not case.early_data)]
        if case.chacha20:
            command += ["--ciphers=NORMAL:-VERS-ALL:+VERS-TLS1.3:-CIPHER-ALL:+CHACHA20-POLY1305"]
        if case.plan is Plan.RESUME:
            # Offered P-384, rustls asks for it with a HelloRetryRequest. That rules out 0-RTT,
            # and makes a gtlsclient that holds a session abort.
            command += ["--groups=-GROUP-ALL:+GROUP-X25519"]
            command += ["--session-file", stage.folder / "session"]
            command += ["--tp-file", stage.folder / "parameters"]
        elif case.plan is Plan.KEY_UPDATE:
            command += ["--key-update=300ms"]
        elif case.plan is Plan.MIGRATE:
            command += ["--change-local-addr=300ms"]

        def fetch(names: list[str]) -> Command:
            urls = [f"https://localhost/{name}" for name in names]
            return [*command, stage.relay[0], str(stage.relay[1]), *urls]

        if case.plan is Plan.SEPARATE:
            return [[fetch([name]) for name in names]]
        if case.plan is Plan.RESUME:
            return [[fetch(names[:1])], [fetch(names[1:])]]
        return [[fetch(names)]]


class Chromium(Stack):
    name = "chromium"
    only_http3 = True

    def client(self, stage: Stage, *, http3: bool) -> list[list[Command]]:
        path = stage.case.browse or ""
        if path == browser.PAGE:
            browser.write_page(stage.root, stage.names)
        else:
            browser.add_awkward_entries(stage.root)
        origin = authority(stage.relay)
        return [[[*browser.command(origin, path, stage.identity.fingerprint, stage.folder)]]]
