"""Headless Chromium's part: its command line, a page to load, and what it must report.

The relay carries only UDP, so whatever the browser shows has come over QUIC.
"""

import html
import json
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from . import checks
from .checks import Evidence, require

PAGE = "page.html"
AWKWARD_NAMES = ["<b>bold & 'quoted'.txt", "naïve 100% #1?.txt"]
REPORT_SCRIPT = """
addEventListener("load", () => {
  const entries = performance.getEntries().filter((entry) => /\\.(js|html)$/.test(entry.name));
  const protocols = entries.map((entry) => entry.nextHopProtocol);
  document.querySelector("pre").textContent = JSON.stringify({ objects, protocols });
});
"""


def command(origin: str, path: str, fingerprint: str, folder: Path) -> list[str]:
    """Loads one address, prints the resulting document and takes a screenshot."""
    host = origin.rpartition(":")[0]
    return [
        "chromium",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        f"--user-data-dir={folder / 'profile'}",
        # Requests for anything but the relay fail at once.
        f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}",
        "--no-proxy-server",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--origin-to-force-quic-on={origin}",
        f"--ignore-certificate-errors-spki-list={fingerprint}",
        "--log-level=3",
        "--dump-dom",
        f"--screenshot={folder / 'screenshot.png'}",
        f"https://{origin}/{path}",
    ]


def write_page(root: Path, names: list[str]) -> None:
    """A page that loads each file as a script, and then reports their contents and protocols."""
    for name in names:
        (root / f"{name}.js").write_text(f'objects.{name} = "{(root / name).read_bytes().hex()}";')
    scripts = "".join(f'<script defer src="{name}.js"></script>' for name in names)
    head = f"<script>const objects = {{}};{REPORT_SCRIPT}</script>{scripts}"
    (root / PAGE).write_text(f"<!doctype html><head>{head}</head><body><pre></pre>")


def add_awkward_entries(root: Path) -> None:
    (root / "a folder").mkdir()
    for name in AWKWARD_NAMES:
        (root / name).touch()


def document(evidence: Evidence) -> str:
    return (evidence.folder / "client.log").read_text(errors="replace")


def check_page(evidence: Evidence) -> None:
    reports = re.findall(r"<pre>(\{.*\})</pre>", document(evidence))
    require(reports, "the page did not load")
    report = json.loads(html.unescape(reports[0]))
    expected = {name: contents.hex() for name, contents in evidence.files.items()}
    require(report["objects"] == expected, "the objects differ from the originals")
    protocols = report["protocols"]
    require(protocols == ["h3"] * (len(expected) + 1), f"loaded over {protocols}")
    checks.dynamic_qpack(evidence)
    checks.post_quantum(evidence)
    checks.compressed_certificate(evidence)


def check_listing(evidence: Evidence) -> None:
    shown = document(evidence)
    anchors = re.findall(r'<a href="([^"]*)"[^>]*>([^<]*)</a>', shown)
    links = {html.unescape(text): urlsplit(html.unescape(href)).path for href, text in anchors}
    for name in [*evidence.files, *AWKWARD_NAMES]:
        require(unquote(links.get(name, "")).endswith(name), f"no link to {name!r} in {links}")
    responses = evidence.connection.streams(checks.SERVER).values()
    carried = any(all(name.encode() in data for name in evidence.files) for data in responses)
    require(carried, "no HTTP/3 response held the listing")
