"""Results as a table or a chart."""

from collections.abc import Sequence
from html import escape

from rich.table import Table
from rich.text import Text

from tokenloom.bench.race import Result
from tokenloom.bench.workloads import WORKLOADS

_COLOURS = ("#2f7de1", "#98a2ae", "#e08a2f", "#3aa675", "#b067d0")
_LEFT = 270
_LONGEST_BAR = 330
_BAR = 14
_WIDTH = 760


def table(results: Sequence[Result]) -> Table:
    shown = Table("workload", "server", box=None)
    for title in ("rate", "unit", "ratio", "first ms", "p50 ms", "p99 ms"):
        shown.add_column(title, justify="left" if title == "unit" else "right")
    for result in results:
        for place, own in enumerate(result.servers):
            ratio = f"{result.ratio:.2f}" if result.ratio is not None and place == 0 else ""
            times = ["" if ms is None else f"{ms:.0f}" for ms in (own.first_token_ms, own.gap_p50_ms, own.gap_p99_ms)]
            shown.add_row(
                "" if place else result.workload, Text(own.server), f"{own.rate:.1f}", result.unit, ratio, *times
            )
    return shown


def chart(results: Sequence[Result]) -> str:
    """An SVG file. In each workload the bars are scaled to the fastest server."""
    parts = []
    x = _LEFT
    y = 44
    for place, own in enumerate(results[0].servers):
        parts += [_bar(x, 14, _BAR, place), _text(x + 20, 26, own.server)]
        x += 44 + 8 * len(own.server)
    for result in results:
        parts += [
            _text(16, y + 12, result.workload, bold=True),
            _text(16, y + 28, WORKLOADS[result.workload].description),
        ]
        if result.ratio is not None:
            parts.append(_text(_WIDTH - 56, y + 12, f"{result.ratio:.1f}\u00d7", bold=True))
        fastest = max(own.rate for own in result.servers)
        for place, own in enumerate(result.servers):
            length = round(_LONGEST_BAR * own.rate / fastest * 0.88)
            parts += [_bar(_LEFT, y, length, place), _text(_LEFT + length + 6, y + 12, f"{own.rate:.0f} {result.unit}")]
            y += _BAR + 3
        y += 14 + (_BAR if len(result.servers) == 1 else 0)
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" rx="6" fill="#fff"/>', *parts, "</svg>\n"])


def _bar(x: int, y: int, length: int, place: int) -> str:
    return f'<rect x="{x}" y="{y}" width="{length}" height="{_BAR}" rx="2" fill="{_COLOURS[place % len(_COLOURS)]}"/>'


def _text(x: int, y: int, text: str, bold: bool = False) -> str:
    style = 'font-weight="bold" font-size="14" fill="#1b222b"' if bold else 'fill="#4b5563"'
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
