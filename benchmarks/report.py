"""Turning results into the tables of `docs/performance.md`, and those into the README's."""

import re
from pathlib import Path

from benchmarks.measure import Race

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
_COLUMNS = ["Work", "Fastest peer", "Forward", "With backward", "Target", "Peak MB, ours / peer"]
_HEADLINES = [
    ("Graph attention on real scans", "PyG message passing, compiled", r"`attention`, (tile|sweep).*"),
    (
        "A whole block on those graphs",
        "One around PyG's `TransformerConv`, compiled",
        r"block, (tile|sweep)[^`]*",
    ),
    ("Local cross-attention block", "The same, bipartite", r"cross-attention block, tile.*"),
    ("Global attention on ragged clouds", "Padding, as in `GPSConv`", r"[\d,]+ clouds of [\d,]+ to [\d,]+"),
    ("The same", "A loop of `scaled_dot_product_attention`", r".*, against a loop"),
    ("Dense blocks and DETR layers", "`torch.nn` or `torch_pointcloud`", r"dense .*"),
    ("Point Transformer V3", "`torch_pointcloud` on spconv", r"PTv3, .*"),
    ("`VoxelConv`", "spconv", r"`VoxelConv`, .*"),
    ("`knn_graph` of points", "`pykdtree` or `pynanoflann`", r"`knn_graph`, (?!.*channels|.*feature).*"),
]
"""A line of the README, its peer, and the rows of the page whose range it gives."""


def _table(columns: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in [columns, *rows]]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def _times(ratio: float) -> str:
    return f"{ratio:.{(ratio < 10) + (ratio < 2)}f}x"


def _marked(race: Race) -> str:
    return f"**{_times(race.ratio)}**" if race.target and race.ratio < race.target else _times(race.ratio)


def _cell(settings: tuple[Race, ...]) -> str:
    """A ratio for each setting, bold if it is under its target, then our time in the first."""
    ms = settings[0].milliseconds
    return f"{' / '.join(map(_marked, settings))} ({ms:,.{(ms < 100) + (ms < 10)}f} ms)"


def _row(title: str, settings: list[list[Race]]) -> list[str]:
    forward, *backward = map(_cell, zip(*settings, strict=True))
    peers = dict.fromkeys(race.peer for races in settings for race in races)
    targets = dict.fromkeys(f"{race.target:.2g}x" if race.target else "none" for race in settings[0])
    memory = " / ".join(f"{megabytes:,.0f}" for megabytes in settings[0][-1].megabytes)
    return [title, ", ".join(peers), forward, "".join(backward), ", ".join(targets), memory]


def tables(results: dict[str, dict]) -> str:
    """One suite's part of the page, from its results under each setting."""
    first, every = results["native"], results.values()
    parts = [f"{first['hardware']}: {' / '.join(results)}."]
    if first["races"]:
        rows = [
            _row(title, [[Race(*race) for race in each["races"][title]] for each in every]) for title in first["races"]
        ]
        parts.append(_table(_COLUMNS, rows))
    if first["figures"]:
        rows = [[title, *(each["figures"][title] for each in every)] for title in first["figures"]]
        parts.append(_table(["What", *results], rows))
    return "\n\n".join(parts)


def _range(cells: list[str]) -> str:
    ratios = [float(number) for cell in cells for number in re.findall(r"([\d.]+)x", cell)]
    return f"{_times(min(ratios))} to {_times(max(ratios))}" if ratios else ""


def headlines(page: str) -> str:
    """The README's table: the worst and the best ratio among each line's rows, under any setting."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines()]
    rows = []
    for work, peer, pattern in _HEADLINES:
        own = [cells for cells in lines if len(cells) == len(_COLUMNS) and re.fullmatch(pattern, cells[0])]
        rows.append([work, peer, _range([cells[2] for cells in own]), _range([cells[3] for cells in own])])
    return _table(["Work", "Peer", "Forward", "With backward"], rows)


def _replace(path: Path, marker: str, text: str) -> None:
    before, rest = path.read_text().split(f"<!-- {marker} -->")
    path.write_text(f"{before}<!-- {marker} -->\n\n{text}\n\n{rest[rest.index('<!-- end -->') :]}")


def write(suite: str, text: str) -> None:
    """Replace the suite's part of the page, and the README's table."""
    _replace(PAGE, suite, text)
    _replace(README, "headlines", headlines(PAGE.read_text()))
