"""Packet keys (RFC 9001 section 5, RFC 9369 section 3.3), derived from a TLS key log."""

import hmac
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305

from .relay import Side

# The secrets of a key log, by label and client random.
Secrets = dict[tuple[str, bytes], bytes]


class Version(Enum):
    V1 = 0x00000001
    V2 = 0x6B3343CF
    REVERSO = 0x00791097

    def __str__(self) -> str:
        return self.name.lower()


class Suite(Enum):
    AES128 = 0x1301
    AES256 = 0x1302
    CHACHA20 = 0x1303


V1_SALT = bytes.fromhex("38762cf7f55934b34d179ae6a4c80cadccbb7f0a")
V2_SALT = bytes.fromhex("0dede3def700a6db819381be6e269dcbf9bd2ed9")


def read_secrets(logs: Iterable[Path]) -> Secrets:
    lines = (line.split() for log in logs for line in log.read_text().splitlines())
    return {
        (words[0], bytes.fromhex(words[1])): bytes.fromhex(words[2])
        for words in lines
        if len(words) == 3
    }


def expand(secret: bytes, label: str, length: int) -> bytes:
    """HKDF-Expand-Label, for outputs no longer than the hash."""
    name = f"tls13 {label}".encode()
    info = length.to_bytes(2) + bytes([len(name)]) + name + b"\0"
    return hmac.digest(secret, info + b"\1", f"sha{8 * len(secret)}")[:length]


class Keys:
    """One sender's keys at one encryption level, through all of its key updates."""

    def __init__(self, secret: bytes, suite: Suite, version: Version) -> None:
        self.suite = suite
        self._prefix = "quicv2" if version is Version.V2 else "quic"
        self._size = 16 if suite is Suite.AES128 else 32
        self._header_key = expand(secret, f"{self._prefix} hp", self._size)
        self._header_block = Cipher(algorithms.AES(self._header_key), modes.ECB()).encryptor()
        self._next_secret = secret
        self._generations: list[tuple[AESGCM | ChaCha20Poly1305, int]] = []
        self._current = 0

    @classmethod
    def initial(cls, connection_id: bytes, sender: Side, version: Version) -> "Keys":
        salt = V2_SALT if version is Version.V2 else V1_SALT
        secret = expand(hmac.digest(salt, connection_id, "sha256"), f"{sender.value} in", 32)
        return cls(secret, Suite.AES128, version)

    @classmethod
    def candidates(cls, secret: bytes, version: Version) -> list["Keys"]:
        """Keys for each suite that fits the secret, since 0-RTT precedes the server's choice."""
        suites = [Suite.AES256] if len(secret) == 48 else [Suite.AES128, Suite.CHACHA20]
        return [cls(secret, suite, version) for suite in suites]

    def mask(self, sample: bytes) -> bytes:
        if self.suite is Suite.CHACHA20:
            stream = Cipher(algorithms.ChaCha20(self._header_key, sample), None)
            return stream.encryptor().update(bytes(16))
        return self._header_block.update(sample)

    def open(
        self, path: int, number: int, phase: int, header: bytes, sealed: bytes
    ) -> bytes | None:
        # Across paths, the relay may read a packet of the old phase after one of the new.
        for generation in (self._current + 1, self._current, self._current - 1):
            if generation < 0 or generation % 2 != phase:
                continue
            while len(self._generations) <= generation:
                self._derive_generation()
            aead, iv = self._generations[generation]
            with suppress(InvalidTag):
                plaintext = aead.decrypt((iv ^ path << 64 ^ number).to_bytes(12), sealed, header)
                self._current = max(self._current, generation)
                return plaintext
        return None

    def _derive_generation(self) -> None:
        secret = self._next_secret
        key = expand(secret, f"{self._prefix} key", self._size)
        aead = ChaCha20Poly1305(key) if self.suite is Suite.CHACHA20 else AESGCM(key)
        self._generations.append((aead, int.from_bytes(expand(secret, f"{self._prefix} iv", 12))))
        self._next_secret = expand(secret, f"{self._prefix} ku", len(secret))
