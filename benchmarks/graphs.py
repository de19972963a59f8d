"""Attention along graphs. Unless a name says otherwise: k = 16, 4 heads of 16 channels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch_geometric.nn import TransformerConv

import pointgraph as pg
from benchmarks.inputs import label, points
from benchmarks.peers import Block, ConvAttention, MessageAttention, compiled
from benchmarks.timing import Contest


def graph(source: str | int, k: int = 16, hubs: bool = False) -> Tensor:
    """A kNN graph. With `hubs`, eight points also exchange edges with a quarter of all points each."""
    edge_index = pg.knn_graph(points(source), k, loop=True)
    if not hubs:
        return edge_index
    count = len(points(source))
    spokes = torch.stack([torch.randint(count, (2 * count,)), torch.randint(8, (2 * count,)) * (count // 8)])
    return torch.cat([edge_index, spokes, spokes.flip(0)], dim=1)


def features(source: str | int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(len(points(source)), *shape, dtype=dtype, requires_grad=True)


def function(source: str | int) -> Contest:
    tensors, edge_index = [features(source, 4, 16) for _ in range(3)], graph(source)
    ours = partial(pg.functional.attention, *tensors, pg.Graph(edge_index, len(tensors[0])))
    return Contest(ours, {"PyG compiled": compiled(MessageAttention(), *tensors, edge_index)}, (10, 10), tensors)


def block(
    source: str | int, targets: tuple = (2, 3), size: int = 16, hubs: bool = False, searches: bool = False
) -> Contest:
    dim, pos, edge_index = 4 * size, points(source), graph(source, hubs=hubs)
    x, peer = features(source, dim), Block(ConvAttention, dim, 4)
    ours = pg.TransformerBlock(dim, 4, neighborhood=pg.KNN(16) if searches else None)
    call = partial(ours, x, pos=pos) if searches else partial(ours, x, edge_index)
    inputs = [x, *ours.parameters(), *peer.parameters()]
    return Contest(call, {"PyG compiled": compiled(peer, x, edge_index)}, targets, inputs)


def conv(edge_dim: int | None) -> Contest:
    x, edge_index = features("tile", 64), graph("tile")
    arguments = x, edge_index, edge_dim and torch.randn(edge_index.shape[1], edge_dim)
    ours, peer = (kind(64, 16, 4, edge_dim=edge_dim) for kind in (pg.TransformerConv, TransformerConv))
    inputs = [x, *ours.parameters(), *peer.parameters()]
    return Contest(partial(ours, *arguments), {"PyG": partial(peer, *arguments)}, (None, 5), inputs)


def against_plain_block(target: float, encoding: str | None = None, autocast: bool = False) -> Contest:
    x, pos, edge_index = features("tile", 64), points("tile"), graph("tile")
    ours, plain = pg.TransformerBlock(64, 4, pos_encoding=encoding), pg.TransformerBlock(64, 4)
    call = torch.autocast(x.device.type, torch.bfloat16, enabled=autocast)(lambda: ours(x, edge_index, pos=pos))
    inputs = [x, *ours.parameters(), *plain.parameters()]
    return Contest(call, {"our plain block": lambda: plain(x, edge_index)}, (target, target), inputs)


CONTESTS: dict[str, Callable[[], Contest]] = {
    "`attention`, tile": partial(function, "tile"),
    "`attention`, tile shuffled": partial(function, "tile shuffled"),
    "block, tile": partial(block, "tile", (4, 5)),
    "block, tile, `KNN(16)` (only ours searches)": partial(block, "tile", (None, None), searches=True),
    "block, sweep": partial(block, "sweep", (2.5, 4)),
    **{f"block, {label(count)}": partial(block, count) for count in (200, 2000)},
    "block, tile 2, heads of 24": partial(block, "tile 2", (4, 4), size=24),
    "block, tile 2, hubs": partial(block, "tile 2", hubs=True),
    "`TransformerConv`, tile": partial(conv, None),
    "`TransformerConv`, tile, `edge_dim=8`": partial(conv, 8),
    "block with `rope`, tile": partial(against_plain_block, 1 / 1.35, "rope"),
    "block with `relative`, tile": partial(against_plain_block, 1 / 1.35, "relative"),
    "block under bfloat16 autocast, tile": partial(against_plain_block, 1, autocast=True),
}
