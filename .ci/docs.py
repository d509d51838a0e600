"""Checks the manual's links and anchors, that no page is orphaned, and the README's example."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
README = ROOT / "README.md"
DOCS = ROOT / "docs"
EXAMPLE = ROOT / "crates/ebbtide/examples/hello.rs"


def prose(page: Path) -> str:
    """The page without its fenced blocks."""
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    slugs = Counter(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def links(page: Path) -> Iterator[tuple[Path, str]]:
    """The file and the anchor of each link that stays in the repository."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def faults() -> Iterator[str]:
    patterns = ["*.md", "docs/**/*.md", "crates/*/README.md", "fuzz/README.md"]
    pages = sorted(page for pattern in patterns for page in ROOT.glob(pattern))
    linked = set()
    for page in pages:
        for target, anchor in links(page):
            linked.add(target)
            if not target.exists():
                yield f"{page} links to {target}, which does not exist"
            elif anchor and anchor not in anchors(target):
                yield f"{page} links to {target}#{anchor}, which is no heading"

    listed = {target for target, _ in links(README)}
    for file in sorted(DOCS.rglob("*.*")):
        if file.suffix == ".md" and file not in listed:
            yield f"the README does not list {file}"
        elif file not in linked:
            yield f"no page links to {file}"
        if file.suffix == ".svg" and file.parent != DOCS / "charts":
            yield f"{file} belongs in docs/charts"

    for source in sorted(ROOT.glob("crates/**/*.rs")):
        for name in re.findall(r"\bdocs/[\w-]+\.md\b", source.read_text()):
            if not (ROOT / name).exists():
                yield f"{source} names {name}, which does not exist"

    program = re.sub(r"(?m)^//!.*\n", "", EXAMPLE.read_text()).lstrip()
    if f"```rust\n{program}```" not in README.read_text():
        yield f"the README's example differs from {EXAMPLE}"


if __name__ == "__main__":
    found = [fault.replace(f"{ROOT}/", "") for fault in faults()]
    print("\n".join(found) or "The manual's links, charts and example are in order.")
    sys.exit(bool(found))
