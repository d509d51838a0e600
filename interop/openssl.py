"""Runs the tool against OpenSSL 3.5 or later, on every standard key exchange and certificate.

`interop/openssl` installs OpenSSL, builds the tool and calls this.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

# OpenSSL's names, which the tool takes as they are.
GROUPS = [
    *("X25519MLKEM768", "SecP256r1MLKEM768", "SecP384r1MLKEM1024"),
    *("MLKEM512", "MLKEM768", "MLKEM1024"),
    *("X25519", "secp256r1", "secp384r1", "secp521r1"),
]
ML_DSA = ["ML-DSA-44", "ML-DSA-65", "ML-DSA-87"]
CLASSICAL = "X25519:secp256r1:secp384r1:secp521r1"
CONTENT = "carried by a post-quantum handshake"
PATIENCE = 60


class CheckError(Exception):
    """A check has failed, for the reason given."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


@dataclass(frozen=True)
class Stage:
    """A folder that holds `file`, and the two programs."""

    tool: str
    openssl: str
    folder: Path

    def run(self, *command: str, stdin: str = "", succeeds: bool = True) -> str:
        done = subprocess.run(
            command,
            cwd=self.folder,
            input=stdin.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=PATIENCE,
            check=False,
        )
        output = done.stdout.decode(errors="replace")
        require((done.returncode == 0) == succeeds, f"{' '.join(command)}:\n{output}")
        return output

    @contextmanager
    def server(self, *command: str) -> Iterator[str]:
        """Starts a server that prints its address, and yields that."""
        log = self.folder / "server.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        try:
            deadline = time.monotonic() + PATIENCE
            while not (found := re.search(r"(127\.0\.0\.1:\d+)\n", log.read_text())):
                require(process.poll() is None and time.monotonic() < deadline, log.read_text())
                time.sleep(0.01)
            yield found[1]
        finally:
            process.kill()
            process.communicate()

    def certify_by_tool(self, algorithm: str) -> None:
        self.run(self.tool, "cert", "--force", "--algorithm", algorithm)

    def certify_by_openssl(self, algorithm: str) -> None:
        self.run(
            *(self.openssl, "req", "-x509", "-newkey", algorithm, "-nodes", "-subj", "/CN=test"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem", "-out", "cert.pem"),
        )

    def serve(self) -> list[str]:
        files = ["--cert", "cert.pem", "--key", "key.pem"]
        return [self.tool, "serve", ".", "--listen", "127.0.0.1:0", *files]

    def s_server(self) -> list[str]:
        files = ["-cert", "cert.pem", "-key", "key.pem"]
        return [self.openssl, "s_server", "-WWW", "-accept", "127.0.0.1:0", *files]

    def s_client(self, address: str, groups: str, quic: bool) -> str:
        """Over TCP it fetches the file. It has no HTTP/3, so over QUIC it only shakes hands."""
        output = self.run(
            *(self.openssl, "s_client", "-connect", address, "-groups", groups, "-msg"),
            *("-CAfile", "cert.pem", "-verify_return_error"),
            *(["-quic", "-alpn", "h3"] if quic else ["-ign_eof"]),
            stdin="" if quic else "GET /file HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
        )
        require("Verify return code: 0 (ok)" in output, output)
        require(quic or CONTENT in output, output)
        hellos = len(re.findall(r"ClientHello$", output, re.MULTILINE))
        require(hellos == 1, f"{hellos} ClientHellos:\n{output}")
        return output

    def get(self, address: str, *flags: str, succeeds: bool = True) -> dict[str, object]:
        command = [self.tool, "get", f"{address}/file", "-fo", "copy", "--cacert", "cert.pem"]
        output = self.run(*command, "--json", "-q", *flags, succeeds=succeeds)
        report: dict[str, object] = json.loads(re.findall(r"^\{.*", output, re.MULTILINE)[0])
        require(not succeeds or (self.folder / "copy").read_text() == CONTENT, "a wrong copy")
        return report


def as_server(stage: Stage, algorithm: str, certify: Callable[[str], None]) -> None:
    certify(algorithm)
    with stage.server(*stage.serve()) as address:
        for group, quic in itertools.product(GROUPS, (True, False)):
            output = stage.s_client(address, group, quic)
            scheme = algorithm.lower().replace("-", "")
            require(f"Peer signature type: {scheme}" in output, output)


def as_client(stage: Stage, algorithm: str, certify: Callable[[str], None]) -> None:
    certify(algorithm)
    with stage.server(*stage.s_server(), "-groups", ":".join(GROUPS)) as address:
        for group in GROUPS:
            used = str(stage.get(address, "--kx", group)["key_exchange"])
            require(used.lower() == group.lower(), f"{used} in place of {group}")


def classical_client(stage: Stage) -> None:
    stage.certify_by_tool("ecdsa-p256")
    with stage.server(*stage.serve()) as address:
        for quic in (True, False):
            stage.s_client(address, CLASSICAL, quic)


def classical_server(stage: Stage) -> None:
    stage.certify_by_tool("ecdsa-p256")
    with stage.server(*stage.s_server(), "-groups", CLASSICAL, "-state") as address:
        require(stage.get(address)["key_exchange"] == "X25519", "another group was used")
    # The tool tries TCPLS first, so there may be more than one connection.
    log = (stage.folder / "server.log").read_text()
    require(0 < log.count("read client hello") == log.count("write certificate\n"), log)


def weak_rsa(stage: Stage) -> None:
    stage.certify_by_openssl("rsa:1024")
    output = stage.run(*stage.serve(), succeeds=False)
    require("at least 2048 bits" in output, output)
    with stage.server(*stage.s_server(), "-cipher", "DEFAULT:@SECLEVEL=0") as address:
        report = stage.get(address, succeeds=False)
        require("cannot trust" in str(report["error"]), str(report))


def main() -> None:
    tool, openssl = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(tool, openssl, Path(folder))
        (stage.folder / "file").write_text(CONTENT)
        checks: dict[str, Callable[[Stage], None]] = {
            "a client without ML-KEM": classical_client,
            "a server without ML-KEM": classical_server,
            "RSA-1024 is refused": weak_rsa,
        }
        makers = {"the tool": stage.certify_by_tool, "OpenSSL": stage.certify_by_openssl}
        for algorithm, maker in itertools.product(ML_DSA, makers):
            for role, check in (("server", as_server), ("client", as_client)):
                name = f"as {role}, with an {algorithm} key made by {maker}"
                checks[name] = partial(check, algorithm=algorithm, certify=makers[maker])
        print(stage.run(openssl, "version"), end="")
        failures = 0
        for name, run in checks.items():
            try:
                run(stage)
                print(f"ok      {name}")
            except (CheckError, subprocess.TimeoutExpired) as error:
                failures += 1
                print(f"FAILED  {name}: {error}")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
