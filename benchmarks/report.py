"""Turning contests into the tables and the chart of `docs/performance.md`."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.timing import Contest, medians, peak_megabytes, with_backward

PAGE = Path(__file__).parents[1] / "docs/performance.md"
HEADER = "| Work | Fastest peer | Forward | With backward | Peak MB, ours / peer |\n|---|---|---|---|---|"
_CHARTED = (
    "`attention`, tile",
    "block, tile",
    "`TransformerConv`, tile",
    "32 clouds of 50 to 4,000",
    "1,000 clouds of 8 to 64",
    "dense block, (2, 2048, 384)",
    "`knn_graph`, tile",
    "`radius_graph`, tile",
    "`fps`, tile",
)


class Row(NamedTuple):
    margin: float
    """The worst ratio over its target."""
    text: str


def measure(name: str, contest: Contest) -> Row:
    """Time a contest forward and with backward. A ratio under its target is marked."""
    cells, margins, fastest_peers = [], [], {}
    for trains, target in zip([False, True][: 1 + bool(contest.inputs)], contest.targets, strict=False):
        calls = [
            with_backward(call, contest.inputs) if trains else call for call in (contest.ours, *contest.peers.values())
        ]
        with torch.set_grad_enabled(trains):
            ours, *peers = medians(calls)
            fastest = peers.index(min(peers))
            if trains or not contest.inputs:
                memory = " / ".join(f"{peak_megabytes(calls[index]):,.0f}" for index in (0, 1 + fastest))
        ratio = peers[fastest] / ours
        fastest_peers[list(contest.peers)[fastest]] = True
        margins.append(ratio / (target or 1))
        missed = f", **under {target:.2g}x**" if target and ratio < target else ""
        cells.append(f"{ratio:.{1 + (ratio < 2)}f}x ({ours:,.{(ours < 100) + (ours < 10)}f} ms){missed}")
    return Row(min(margins), "| " + " | ".join([name, ", ".join(fastest_peers), *[*cells, ""][:2], memory]) + " |")


def write(suite: str, text: str) -> None:
    """Replace the suite's part of the page, and redraw the chart."""
    page = re.sub(f"(?s)(<!-- {suite} -->).*?(<!-- end -->)", lambda m: f"{m[1]}\n\n{text}\n\n{m[2]}", PAGE.read_text())
    PAGE.write_text(page)
    _draw({cells[0]: cells[1:] for cells in (line.strip("| ").split(" | ") for line in page.splitlines())})


def _draw(rows: dict[str, list[str]]) -> None:
    from matplotlib.figure import Figure

    names = [name for name in _CHARTED if name in rows]
    ax = Figure(figsize=(8, 4.6), layout="constrained").subplots()
    for column, title in (1, "forward"), (2, "with backward"):
        ratios = {
            place: float(rows[name][column].split("x")[0]) for place, name in enumerate(names) if rows[name][column]
        }
        bars = ax.barh([place + 0.4 * column - 0.6 for place in ratios], ratios.values(), 0.4, label=title)
        ax.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    ax.set_yticks(
        range(len(names)), [f"{name.replace('`', '')}\nagainst {rows[name][0]}" for name in names], fontsize=8
    )
    ax.axvline(1, color="0.3", linewidth=0.8)
    ax.set_xlabel("times faster than the peer")
    ax.spines[["top", "right"]].set_visible(False)
    ax.invert_yaxis()
    ax.legend(frameon=False)
    ax.figure.savefig(PAGE.parent / "images/speed.png", dpi=110)
