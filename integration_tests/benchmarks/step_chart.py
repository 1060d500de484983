"""The benchmark's figures as a bar chart, in SVG."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from step_report import Result, Role

_COLOURS = {Role.OURS: "#1f6feb", Role.NATIVE: "#1f6feb", Role.PEER: "#8b949e", Role.FLOOR: "#d0d7de"}
_LABELS, _PANEL, _BAR, _ROW, _TOP = 200, 290, 220, 28, 40  # Pixels.


def chart(results: Sequence[Result]) -> str:
    panels = {
        "Step (ms)": [1000 * result.seconds for result in results],
        "Peak memory per rank (MiB)": [result.peak_bytes / 2**20 for result in results],
    }
    width, height = _LABELS + len(panels) * _PANEL, _TOP + len(results) * _ROW + 8
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for row, result in enumerate(results):
        label = escape(result.system.label)
        shapes.append(f'<text x="{_LABELS - 10}" y="{_TOP + row * _ROW + 15}" text-anchor="end">{label}</text>')
    for column, (title, values) in enumerate(panels.items()):
        x = _LABELS + column * _PANEL
        shapes.append(f'<text x="{x}" y="24" font-weight="bold">{title}</text>')
        for row, (result, value) in enumerate(zip(results, values, strict=True)):
            y, length = _TOP + row * _ROW, round(_BAR * max(value, 0) / max(*values, 1))
            shapes.append(f'<rect x="{x}" y="{y}" width="{length}" height="20" fill="{_COLOURS[result.system.role]}"/>')
            shapes.append(f'<text x="{x + length + 6}" y="{y + 15}">{value:.0f}</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="13">', *shapes, "</svg>\n"])
