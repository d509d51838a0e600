"""The columns of the matrix: who is client, who is server, and the version they should use."""

from dataclasses import dataclass

from .cases import Case
from .keys import Version
from .relay import Side
from .stacks import Aioquic, Chromium, Ebbtide, Ngtcp2, Noq, Quiceh, Quinn, Stack, Tool

V1, V2, REVERSO = Version.V1, Version.V2, Version.REVERSO


@dataclass(frozen=True)
class Column:
    group: str
    label: str
    client: Stack
    server: Stack
    version: Version = V1
    # The client accepts only that version. Otherwise it keeps its default.
    forced: bool = False

    @property
    def name(self) -> str:
        return f"{self.group}:{self.label}"

    @property
    def own(self) -> bool:
        return self.client.ours and self.server.ours

    def supports(self, case: Case) -> bool:
        if (case.browse is not None) != isinstance(self.client, Chromium):
            return False
        if case.multipath and not (self.client.multipath and self.server.multipath):
            return False
        if case.name == "tshark" and self.version is not V1:
            return False
        return self.client.supports(case, Side.CLIENT) and self.server.supports(case, Side.SERVER)

    def stacks(self, case: Case) -> dict[Side, Stack]:
        ends = {Side.CLIENT: self.client, Side.SERVER: self.server}
        return {side: Tool() if case.tool and end.ours else end for side, end in ends.items()}

    def versions(self, case: Case) -> tuple[dict[Side, tuple[Version, ...]], Version]:
        """What each side is told to accept, and what they should settle on."""
        client: tuple[Version, ...] = (self.version,) if self.forced else ()
        if not case.negotiate or (self.own and not self.forced):
            return {Side.CLIENT: client, Side.SERVER: ()}, self.version
        # In Ebbtide's own v1 column, the server turns the offer down.
        agreed = self.version if self.own else V2
        offer = (V2 if agreed is V1 else agreed, V1)
        return {Side.CLIENT: offer, Side.SERVER: (V1,) if agreed is V1 else offer}, agreed


STANDARD_PEERS = [Quinn(), Noq(), Ngtcp2(), Aioquic()]

COLUMNS = [
    *(Column("client", peer.name, Ebbtide(), peer) for peer in STANDARD_PEERS),
    Column("client", "quiceh", Ebbtide(), Quiceh(), REVERSO, forced=True),
    *(Column("server", peer.name, peer, Ebbtide()) for peer in STANDARD_PEERS),
    Column("server", "quiceh", Quiceh(), Ebbtide(), REVERSO),
    Column("server", "chromium", Chromium(), Ebbtide()),
    *(Column("both", str(v), Ebbtide(), Ebbtide(), v, forced=True) for v in Version),
    Column("both", "default", Ebbtide(), Ebbtide(), REVERSO),
]

# Each peer against itself. A case that fails here as well is not Ebbtide's fault.
CONTROLS = [
    *(Column("control", peer.name, peer, peer) for peer in STANDARD_PEERS),
    Column("control", "quiceh", Quiceh(), Quiceh(), REVERSO),
]
