"""Attention along graphs. Unless a name says otherwise: k = 16, 4 heads of 16 channels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import TransformerConv

import pointgraph as pg
from benchmarks.inputs import SCANS, label, points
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


def function(source: str | int, targets: tuple, eager: bool = False, heads: int = 4, dtype=torch.float32) -> Contest:
    tensors, edge_index = [features(source, heads, 16, dtype=dtype) for _ in range(3)], graph(source)
    ours = partial(pg.functional.attention, *tensors, pg.Graph(edge_index, len(tensors[0])))
    peer = (partial if eager else compiled)(MessageAttention(), *tensors, edge_index)
    return Contest(ours, {"PyG" if eager else "PyG compiled": peer}, targets, tensors)


def block(
    source: str | int, targets: tuple = (2, 3), k: int = 16, heads: int = 4, size: int = 16, hubs: bool = False,
    form: str = "edge_index", dtype: torch.dtype = torch.float32,
) -> Contest:  # fmt: skip
    dim, pos, edge_index = heads * size, points(source), graph(source, k, hubs)
    x, peer = features(source, dim, dtype=dtype), Block(ConvAttention, dim, heads).to(dtype)
    ours = pg.TransformerBlock(dim, heads, neighborhood=pg.KNN(k) if form == "neighborhood" else None).to(dtype)
    data, prepared = Data(x=x, edge_index=edge_index), pg.Graph(edge_index, len(x))
    call = {
        "edge_index": lambda: ours(x, edge_index),
        "prepared": lambda: ours(x, prepared),
        "Data": lambda: ours(data).x,
        "neighborhood": lambda: ours(x, pos=pos),
    }[form]
    inputs = [x, *ours.parameters(), *peer.parameters()]
    return Contest(call, {"PyG compiled": compiled(peer, x, edge_index)}, targets, inputs)


def stack() -> Contest:
    x, edge_index = features("tile", 64), graph("tile")
    ours, peer = pg.TransformerEncoder(pg.TransformerBlock(64, 4), 3), Block(ConvAttention, 64, 4)
    fast = torch.compile(peer, dynamic=False)
    peers = {"PyG compiled": lambda: fast(fast(fast(x, edge_index), edge_index), edge_index)}
    return Contest(lambda: ours(x, edge_index), peers, (2, 3), [x, *ours.parameters(), *peer.parameters()])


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


def unet() -> Contest:
    model: nn.Module = pg.PointUNet(4, 3, 0.3)
    call = partial(model, features("tile", 4), points("tile"))
    return Contest(call, {"itself on scatter": pg.attention_backend("scatter")(call)}, inputs=list(model.parameters()))


CONTESTS: dict[str, Callable[[], Contest]] = {
    "`attention`, tile": partial(function, "tile", (10, 10)),
    "`attention`, tile, eager peer": partial(function, "tile", (8, 6), eager=True),
    "`attention`, tile shuffled": partial(function, "tile shuffled", (10, 10)),
    "`attention`, room": partial(function, "room", (10, 10)),
    "block, tile": partial(block, "tile", (2.5, 4)),
    "block, tile shuffled": partial(block, "tile shuffled", (2.5, 4)),
    "block, tile, prepared": partial(block, "tile", (2.5, 4), form="prepared"),
    "block, tile, `Data`": partial(block, "tile", (2.5, 4), form="Data"),
    "block, tile, `KNN(16)` (only ours searches)": partial(block, "tile", (None, None), form="neighborhood"),
    **{
        f"block, {name}": partial(block, name, (2.5, 4) if name in ("sweep", "room") else (2, 3))
        for name in list(SCANS)[1:]
    },
    **{f"block, {label(count)}": partial(block, count) for count in (200, 500, 2000, 20_000, 10**6)},
    **{f"block, tile 2, k = {k}": partial(block, "tile 2", k=k) for k in (8, 64)},
    **{f"block, tile 2, heads of {size}": partial(block, "tile 2", size=size) for size in (8, 24, 64)},
    "block, tile 2, hubs": partial(block, "tile 2", hubs=True),
    "stack of 3, tile": stack,
    "`TransformerConv`, tile": partial(conv, None),
    "`TransformerConv`, tile, `edge_dim=8`": partial(conv, 8),
    "block with `rope`, tile": partial(against_plain_block, 1 / 1.35, "rope"),
    "block with `relative`, tile": partial(against_plain_block, 1 / 1.35, "relative"),
    "block under bfloat16 autocast, tile": partial(against_plain_block, 1, autocast=True),
    "`PointUNet`, tile": unet,
}
