"""Draws the speed ratios in `make bench`'s output, or in a page that quotes it, as an SVG.

python benchmarks/chart.py docs/performance.md docs/speed.svg
"""

from __future__ import annotations

import html
import re
from pathlib import Path
from typing import Iterator, NamedTuple

from absl import app
from frameworks_variants import TASKS

from castwise.base import files

_COLUMN, _LABEL, _BARS, _ROW, _BAR = 290, 90, 150, 19, 13
_FASTER, _SLOWER, _INK = "#1a6fb5", "#d1701c", "#24292f"


class Panel(NamedTuple):
    column: int
    title: str
    # It shows the first row of this name that follows these words.
    after: str
    row: str


_TRAINING, _FASTEST = "Training: speed over float32", "auto over the fastest peer"
_PANELS = (
    Panel(0, "Training, over float32", _TRAINING, "auto"),
    Panel(1, "Training, over TensorFlow's best", _TRAINING, "training: auto over the best peer"),
    Panel(2, "Training, over PyTorch or TensorFlow", TASKS["training"][0], _FASTEST),
    Panel(2, "Serving one example, over OpenVINO", TASKS["one"][0], _FASTEST),
    Panel(2, "Serving a batch, over OpenVINO", TASKS["batch"][0], _FASTEST),
)


def speeds(text: str) -> dict[Panel, dict[str, float]]:
    """For each panel that the text has figures for, each model's ratio."""
    found = {panel: _ratios(text.partition(panel.after)[2], panel.row) for panel in _PANELS}
    if not any(found.values()):
        raise ValueError(f"it has no figures for auto, such as those under {_TRAINING!r}")
    return {panel: ratios for panel, ratios in found.items() if ratios}


def _ratios(text: str, name: str) -> dict[str, float]:
    for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
        lines = table.replace("`", "").splitlines()
        header, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
        for row in (row for row in rows if row[0] == name):
            cells = list(zip(header, row))[1 : header.index("geometric mean")]
            return {model: float(cell) for model, cell in cells if re.fullmatch(r"[\d.]+", cell)}
    return {}


def draw(panels: dict[Panel, dict[str, float]]) -> str:
    unit = _BARS / max(1, *(max(ratios.values()) for ratios in panels.values()))
    parts, heights = [], dict.fromkeys((panel.column for panel in panels), 0)
    for panel, ratios in panels.items():
        left = _COLUMN * list(heights).index(panel.column)
        parts += _panel(panel.title, ratios, left, heights[panel.column], unit)
        heights[panel.column] += _ROW * (len(ratios) + 2)
    size = f'width="{_COLUMN * len(heights)}" height="{max(heights.values())}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" fill="{_INK}">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _panel(title: str, ratios: dict[str, float], left: int, top: int, unit: float) -> Iterator[str]:
    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" font-size="12"{style}>{html.escape(words)}</text>'

    zero, first = left + _LABEL, top + _ROW + 8
    yield text(left + 8, top + _ROW, title, ' font-weight="bold"')
    for row, (model, ratio) in enumerate(ratios.items()):
        y, colour = first + row * _ROW, _FASTER if ratio >= 1 else _SLOWER
        yield text(zero - 6, y + _BAR - 2, model, ' text-anchor="end"')
        yield f'<rect x="{zero}" y="{y}" width="{ratio * unit:.0f}" height="{_BAR}" fill="{colour}"/>'
        yield text(zero + max(ratio, 1) * unit + 4, y + _BAR - 2, f"{ratio:.2f}")
    par = f"M{zero + unit:.0f} {first - 3}v{len(ratios) * _ROW}"
    yield f'<path d="{par}" stroke="{_INK}" stroke-dasharray="3"/>'


def main(words: list[str]) -> None:
    if len(words) != 3:
        raise app.UsageError("name the benchmark's output, and the picture to write")
    try:
        files.write_atomically(words[2], draw(speeds(files.read_text(Path(words[1])))))
    except (OSError, ValueError) as error:
        raise app.UsageError(f"cannot draw {words[1]}: {error}") from None


if __name__ == "__main__":
    app.run(main)
