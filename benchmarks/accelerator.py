"""The GPU targets: 128 channels in bfloat16, on generated points. On a CPU the inputs shrink."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import pointgraph as pg
from benchmarks import clouds, graphs
from benchmarks.inputs import points
from benchmarks.timing import Contest, medians, with_backward


def _count() -> int:
    return 20_000 if torch.get_default_device().type == "cpu" else 1_000_000


def _contest(make: Callable[..., Contest], target: float) -> Contest:
    return make(_count(), (None, target), heads=8, dtype=torch.bfloat16)


CONTESTS: dict[str, Callable[[], Contest]] = {
    "`attention`": partial(_contest, graphs.function, 3),
    "block": partial(_contest, graphs.block, 2),
    "skewed clouds": lambda: clouds.ragged((64, 50, _count() // 100, True), (None, 3), torch.bfloat16),
}


def figures() -> Iterator[tuple[str, str]]:
    count = _count()
    contest, buffer = graphs.function(count, (), True, 8, torch.bfloat16), torch.empty(256 * count)
    calls = [
        with_backward(contest.ours, contest.inputs),
        buffer.clone,
        partial(pg.knn_graph, points(count), 16, loop=True),
    ]
    attention, copy, search = medians(calls)
    # Each pass moves its operands once: 14 tensors of points, 5 of edges x heads and 3 pairs of indices.
    traffic = count * (14 * 128 * 2 + 16 * (5 * 8 * 4 + 3 * 8))
    yield (
        "`attention` with backward, share of the copy bandwidth",
        f"{traffic / attention / (2 * buffer.nbytes / copy):.0%}",
    )
    yield f"`knn_graph`, {count:,} points", f"{search:.1f} ms"
