"""Draws the first table of training speeds in `make bench`'s output, or in a page that quotes it, as an SVG.

python benchmarks/chart.py docs/performance.md docs/speed.svg
"""

from __future__ import annotations

import html
import re
from pathlib import Path

from absl import app
from speed_variants import PEERS

from castwise.base import files

_LEFT, _TOP, _ROW, _BAR, _WIDTH = 110, 56, 30, 11, 640
_OURS, _THEIRS, _INK = "#1a6fb5", "#b4b9c0", "#24292f"


def speeds(text: str) -> dict[str, tuple[float, float]]:
    """For each model, the speed over float32 of `auto` and of the fastest peer."""
    found = re.search(r"Training: speed over float32.*\n\n((?:\|.*\n)+)", text)
    if not found:
        raise ValueError("it has no table under 'Training: speed over float32'")
    header, _, *lines = (
        [cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in found[1].splitlines()
    )
    result = {}
    for index, model in enumerate(header[1:-1], 1):
        column = {line[0]: float(line[index]) for line in lines if re.fullmatch(r"[\d.]+", line[index])}
        peers = [column[name] for name in PEERS if name in column]
        if "auto" in column and peers:
            result[model] = column["auto"], max(peers)
    if not result:
        raise ValueError("no model has a figure both for auto and for a peer")
    return result


def draw(by_model: dict[str, tuple[float, float]]) -> str:
    unit = (_WIDTH - _LEFT - 50) / max(1, *map(max, by_model.values()))
    bottom, one = _TOP + _ROW * len(by_model), _LEFT + unit

    def text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> str:
        place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
        return f'<text {place} font-size="{size}">{html.escape(words)}</text>'

    def bar(x: float, y: float, width: float, colour: str) -> str:
        return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_BAR}" fill="{colour}"/>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 22}" '
        f'font-family="sans-serif" fill="{_INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(_LEFT, 20, "Training speed over float32", size=15),
        bar(_LEFT, 31, _BAR, _OURS) + text(_LEFT + 16, 41, "castwise"),
        bar(_LEFT + 90, 31, _BAR, _THEIRS)
        + text(_LEFT + 106, 41, "the best of TensorFlow's pass and Keras's policy"),
    ]
    for row, (model, pair) in enumerate(by_model.items()):
        top = _TOP + row * _ROW
        parts.append(text(_LEFT - 8, top + _BAR + 5, model, "end"))
        for y, speed, colour in zip((top, top + _BAR + 1), pair, (_OURS, _THEIRS)):
            parts.append(bar(_LEFT, y, speed * unit, colour))
            parts.append(text(_LEFT + speed * unit + 4, y + _BAR - 1, f"{speed:.2f}", size=11))
    parts.append(f'<path d="M{one:.0f} {_TOP - 4}V{bottom}" stroke="{_INK}" stroke-dasharray="3"/>')
    return "\n".join([*parts, text(one, bottom + 14, "float32", "middle"), "</svg>\n"])


def main(words: list[str]) -> None:
    if len(words) != 3:
        raise app.UsageError("name the benchmark's output, and the picture to write")
    try:
        files.write_atomically(words[2], draw(speeds(files.read_text(Path(words[1])))))
    except (OSError, ValueError) as error:
        raise app.UsageError(f"cannot draw {words[1]}: {error}") from None


if __name__ == "__main__":
    app.run(main)
