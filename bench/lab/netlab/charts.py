"""Charts in SVG."""

import math
from html import escape

from .faults import Fault
from .measures import Median, Record

WIDTH, LEFT, RIGHT = 720, 44, 704
TITLE_HEIGHT, PANEL_HEIGHT, PLOT_HEIGHT, AXIS_HEIGHT = 58, 124, 96, 30
OURS, SECOND, RIVAL = "#1a7fb8", "#2e8b57", "#e09a3e"


def tick_step(largest: float, most: int) -> float:
    """The least of 1, 2, 5, 10, 20 and so on that reaches `largest` in `most` steps."""
    power = 10.0 ** math.floor(math.log10(largest / most))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * most >= largest)


def canvas(title: str, height: int) -> list[str]:
    heading = escape(title)
    heading_size = min(15, 1150 // len(heading))
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        f"<title>{heading}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="26" font-size="{heading_size}" font-weight="bold">{heading}</text>',
    ]


def goodput(title: str, records: dict[str, Record], faults: list[Fault], capacity: float) -> str:
    """Over time, in one panel for each flow, on the same scales.

    `capacity` is that of all paths, in Mbit/s. The burst that ends a stall is cut off.
    """
    seconds = max(record.seconds for record in records.values())
    step = 0.1 if seconds < 15 else 0.25
    ceiling = 1.25 * capacity
    bottom = TITLE_HEIGHT + PANEL_HEIGHT * len(records)

    def x(at: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * at / seconds:.1f}"

    def panel(name: str, record: Record, base: int) -> list[str]:
        def y(rate: float) -> str:
            return f"{base - PLOT_HEIGHT * min(rate / ceiling, 1):.1f}"

        parts = [f'<text x="{LEFT}" y="{base - PLOT_HEIGHT - 5}">{escape(name)}</text>']
        for rate in (0, capacity / 2, capacity):
            parts.append(f'<path d="M{LEFT} {y(rate)}H{RIGHT}" stroke="#ddd"/>')
            parts.append(
                f'<text x="{LEFT - 6}" y="{y(rate)}" dy="4" text-anchor="end">{rate:g}</text>'
            )
        rates = enumerate(record.goodput_over_time(step), 1)
        outline = "".join(f"V{y(rate)}H{x(n * step)}" for n, rate in rates)
        colour = OURS if name.startswith("Ebbtide") else RIVAL
        paint = f'fill="{colour}" fill-opacity=".3" stroke="{colour}"'
        return [*parts, f'<path d="M{LEFT} {base}{outline}V{base}" {paint}/>']

    svg = canvas(f"{title}: Mbit/s in steps of {step:g} s", bottom + AXIS_HEIGHT)
    for n, (name, record) in enumerate(records.items(), 1):
        svg += panel(name, record, TITLE_HEIGHT + PANEL_HEIGHT * n)
    for fault in faults:
        if fault.at < seconds:
            line = f"M{x(fault.at)} {TITLE_HEIGHT - 14}V{bottom}"
            svg.append(f'<path d="{line}" stroke="#b33" stroke-dasharray="3 3"/>')
            place = f'x="{x(fault.at)}" y="{TITLE_HEIGHT - 4}" dx="4"'
            svg.append(f'<text {place} font-size="11" fill="#b33">{escape(fault.label)}</text>')
    tick = tick_step(seconds, 10)
    for n in range(int(seconds / tick) + 1):
        place = f'x="{x(n * tick)}" y="{bottom + 18}"'
        svg.append(f'<text {place} text-anchor="middle">{n * tick:g} s</text>')
    return "\n".join([*svg, "</svg>\n"])


def size_label(size: int) -> str:
    return f"{size / 1e6:g} MB" if size >= 1e6 else f"{size / 1e3:g} kB"


def ratios(title: str, series: dict[str, dict[int, Median]]) -> str:
    """Medians and their intervals, by size on a logarithmic scale."""
    sizes = sorted(next(iter(series.values())))
    highest = max(median.high for points in series.values() for median in points.values())
    ceiling, bottom = math.ceil(4 * max(highest, 1.1)) / 4, TITLE_HEIGHT + 2 * PANEL_HEIGHT

    def x(size: int) -> str:
        share = math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0])
        return f"{LEFT + 40 + (RIGHT - LEFT - 80) * share:.1f}"

    def y(ratio: float) -> str:
        return f"{bottom - 2 * PANEL_HEIGHT * ratio / ceiling:.1f}"

    svg = canvas(title, bottom + AXIS_HEIGHT)
    for ratio in (quarters / 4 for quarters in range(round(4 * ceiling) + 1)):
        grey = "#888" if ratio == 1 else "#ddd"
        svg.append(f'<path d="M{LEFT} {y(ratio)}H{RIGHT}" stroke="{grey}"/>')
        svg.append(f'<text x="{LEFT - 6}" y="{y(ratio)}" dy="4" text-anchor="end">{ratio:g}</text>')
    for size in sizes:
        place = f'x="{x(size)}" y="{bottom + 18}"'
        svg.append(f'<text {place} text-anchor="middle">{size_label(size)}</text>')
    for n, (name, points) in enumerate(series.items()):
        colour, side = ((OURS, -12), (SECOND, 20))[n % 2]
        svg.append(f'<text x="{LEFT + 220 * n}" y="47" fill="{colour}">{escape(name)}</text>')
        line = "L".join(f"{x(size)} {y(points[size].value)}" for size in sizes)
        svg.append(f'<path d="M{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for size, median in points.items():
            interval = f"M{x(size)} {y(median.low)}V{y(median.high)}"
            svg.append(f'<path d="{interval}" stroke="{colour}" stroke-width="5"/>')
            place = f'x="{x(size)}" y="{y(median.value)}" dy="{side}" text-anchor="middle"'
            svg.append(f'<text {place} fill="{colour}">{median.value:.2f}</text>')
    return "\n".join([*svg, "</svg>\n"])
