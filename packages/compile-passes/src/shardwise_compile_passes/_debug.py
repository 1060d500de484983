"""Write graphs and plans to files, with a picture of memory and communication over the step."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from html import escape
from pathlib import Path

from torch.fx import GraphModule

from ._analysis import bytes_in_flight_csv
from ._plan import Plan

# Pixels: the place and size of the memory chart, and the height of each row of marks under it.
_LEFT = 90
_TOP = 30
_WIDTH = 860
_HEIGHT = 200
_ROW = 18
_COLOURS = (
    ("compute", "#888"),
    ("gather", "#1f77b4"),
    ("reduce", "#d62728"),
    ("offload", "#2ca02c"),
    ("reload", "#c80"),
)


class DebugLog:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)

    def write_piece(self, name: str, module: GraphModule) -> None:
        self._write(f"{name}.txt", module.print_readable(print_output=False))
        self._write(f"{name}.csv", bytes_in_flight_csv(module.graph))

    def write_graphs(self, name: str, graphs: Mapping[str, GraphModule]) -> None:
        self._write(f"{name}.txt", "\n\n".join(f"# {title}\n{graph.code.strip()}" for title, graph in graphs.items()))

    def write_plan(self, name: str, plan: Plan, graphs: Mapping[str, GraphModule]) -> None:
        name = "".join(letter if letter.isalnum() or letter in "-_" else "_" for letter in name)
        self._write(f"{name}.plan.txt", "\n".join(plan.lines()))
        self._write(f"{name}.svg", picture(plan))
        self.write_graphs(f"{name}.graphs", graphs)

    def _write(self, name: str, text: str) -> None:
        (self._folder / name).write_text(text + "\n", encoding="utf-8")


def picture(plan: Plan) -> str:
    """Draw one micro-batch: memory against the time spent computing, and a row of marks for each kind of op.

    Args:
        plan: One with a profile, since nothing else has times and peaks.

    Returns:
        An SVG document.
    """
    usage = plan.memory()
    ends = list(itertools.accumulate(op.seconds for op in plan.ops))
    scale = _WIDTH / (max(ends, default=0) or 1)
    highest = max([*usage, 1])
    shown = plan.budget is not None and plan.budget < 2 * highest
    top = max(highest, plan.budget or 0) if shown else highest
    rows = {kind: (_TOP + _HEIGHT + 10 + _ROW * row, colour) for row, (kind, colour) in enumerate(_COLOURS)}
    budget = "" if plan.budget is None else f", budget {plan.budget / 2**20:.1f} MiB"
    title = f"Peak {highest / 2**20:.1f} MiB{budget}, {1000 * max(ends, default=0):.1f} ms of computation"
    parts = [f'<text x="{_LEFT}" y="18">{title}</text><text x="8" y="{_TOP + _HEIGHT}">memory</text>']
    parts += [f'<text x="8" y="{y + 11}">{kind}</text>' for kind, (y, _) in rows.items()]
    for op, used, end in zip(plan.ops, usage, ends, strict=True):
        x = _LEFT + (end - op.seconds) * scale
        seconds = op.seconds
        if op.kind == "compute":
            height = _HEIGHT * max(used, 0) / top
            label = f"{op.graph}: {used / 2**20:.1f} MiB"
            parts.append(_bar(x, _TOP + _HEIGHT - height, seconds * scale, height, "#9ecae1", label))
        elif op.kind == "gather":
            seconds = plan.gather_seconds(sum(plan.weights[name] for name in op.items))
        elif op.kind == "reduce":
            seconds = plan.reduce_seconds(sum(plan.gradients.get(name, 0) for name in op.items))
        if op.kind in rows:
            parts.append(_bar(x, rows[op.kind][0], seconds * scale, _ROW - 4, rows[op.kind][1], str(op)))
    if shown and plan.budget is not None:
        parts.append(_bar(_LEFT, _TOP + _HEIGHT * (1 - plan.budget / top), _WIDTH, 1, "#000", "budget"))
    size = f'width="{_LEFT + _WIDTH + 50}" height="{_TOP + _HEIGHT + 20 + _ROW * len(rows)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">{"".join(parts)}</svg>'
    )


def _bar(x: float, y: float, width: float, height: float, colour: str, label: str) -> str:
    shape = f'x="{x:.1f}" y="{y:.1f}" width="{max(width, 1):.1f}" height="{height:.1f}"'
    return f'<rect {shape} fill="{colour}" fill-opacity="0.7"><title>{escape(label)}</title></rect>'
