"""A throwaway authority and a server certificate for the loopback addresses."""

import base64
import hashlib
import ipaddress
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from cryptography.x509.oid import NameOID


@dataclass(frozen=True)
class Identity:
    authority: Path
    certificate: Path
    key: Path
    # The hash of the server's public key, as Chromium takes it.
    fingerprint: str


def draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "interop authority")]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=1),
    )


def make_identity(folder: Path, padding: int) -> Identity:
    """Writes the files. Random bytes make the certificate about `padding` bytes longer."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority = (
        draft("interop authority", authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(authority_key, hashes.SHA256())
    )
    names: list[x509.GeneralName] = [x509.DNSName("localhost")]
    names += [x509.IPAddress(ipaddress.ip_address(host)) for host in ("127.0.0.1", "::1")]
    # Under the arc for examples. Anything but noise would be compressed.
    noise = secrets.token_bytes(1 + padding)
    filler = x509.UnrecognizedExtension(x509.ObjectIdentifier("2.999"), noise)
    certificate = (
        draft("localhost", key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(filler, critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    public = key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    fingerprint = base64.b64encode(hashlib.sha256(public).digest()).decode()
    identity = Identity(folder / "ca.pem", folder / "cert.pem", folder / "key.pem", fingerprint)
    identity.authority.write_bytes(authority.public_bytes(Encoding.PEM))
    identity.certificate.write_bytes(certificate.public_bytes(Encoding.PEM))
    identity.key.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return identity
