"""Attention between two clouds, edge encodings and block options: k = 16, and 4 heads of 16 channels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.nn.models.schnet import GaussianSmearing

import pointgraph as pg
from benchmarks.graphs import features, graph
from benchmarks.inputs import cloud_ids, label, points
from benchmarks.peers import Block, CrossBlock, EdgeAttention, PaddedAttention, compiled
from benchmarks.timing import Contest

DIM, HEADS, FEATURES = 64, 4, 8


def cross(source: str | int, step: int, targets: tuple) -> Contest:
    """The queries lie near one point in every `step`."""
    pos = points(source)
    queries = pos[::step] + 0.1 * torch.randn_like(pos[::step])
    x = features(source, DIM), torch.randn(len(queries), DIM, requires_grad=True)
    edge_index = pg.knn(pos, queries, 16).flip(0)
    ours, peer = pg.CrossAttentionBlock(DIM, HEADS), CrossBlock(DIM, HEADS)
    inputs = [*x, *ours.parameters(), *peer.parameters()]
    return Contest(partial(ours, x, edge_index), {"PyG compiled": compiled(peer, x, edge_index)}, targets, inputs)


class _Radial(GaussianSmearing):
    def forward(self, offsets: Tensor) -> Tensor:
        return super().forward(offsets.norm(dim=1))


def encoded(source: str | int, learned: bool) -> Contest:
    if learned:
        network = nn.Sequential(nn.Linear(3, 16), nn.SiLU(), nn.Linear(16, FEATURES))
        encoding = pg.EdgeEncoding(DIM, network, FEATURES)
    else:
        network, encoding = _Radial(num_gaussians=FEATURES), pg.DistanceEncoding(DIM, features=FEATURES)
    x, pos, edge_index = features(source, DIM), points(source), graph(source)
    ours = pg.TransformerBlock(DIM, HEADS, pos_encoding=encoding)
    peer = Block(partial(EdgeAttention, network=network, features=FEATURES), DIM, HEADS)
    inputs = list(dict.fromkeys([x, *ours.parameters(), *peer.parameters()]))
    peers = {"PyG compiled": compiled(peer, x, edge_index, pos)}
    return Contest(partial(ours, x, edge_index, pos=pos), peers, (2, 2), inputs)


def groups() -> Contest:
    """The peer gets sorted ids, which it needs. Ours are prepared in each call."""
    ids = cloud_ids(1000, 8, 200, skewed=True)
    x = torch.randn(len(ids), DIM, requires_grad=True)
    ours, peer = pg.TransformerBlock(DIM, HEADS), Block(PaddedAttention, DIM, HEADS)
    inputs = [x, *ours.parameters(), *peer.parameters()]
    return Contest(lambda: ours(x, pg.Groups(ids)), {"padding": partial(peer, x, ids)}, (2, 2), inputs)


def option(cutoff: float | None = None, **options: object) -> Contest:
    x, pos, edge_index = features("tile", DIM), points("tile"), graph("tile")
    ours, plain = pg.TransformerBlock(DIM, HEADS, **options), pg.TransformerBlock(DIM, HEADS)
    call = partial(ours, x, pg.Graph(edge_index, len(x), cutoff=cutoff), pos=pos)
    inputs = [x, *ours.parameters(), *plain.parameters()]
    return Contest(call, {"our plain block": partial(plain, x, pg.Graph(edge_index, len(x)))}, inputs=inputs)


CONTESTS: dict[str, Callable[[], Contest]] = {
    "cross-attention block, tile, a query for each point": partial(cross, "tile", 1, (4, 4)),
    "cross-attention block, tile 2, a query for 4 points": partial(cross, "tile 2", 4, (4, 4)),
    "cross-attention block, 2,000 generated points": partial(cross, 2000, 1, (2, 2)),
    **{
        f"block with `{name}`, {label(source)}": partial(encoded, source, name == "EdgeEncoding")
        for name in ("EdgeEncoding", "distance")
        for source in ("tile", 2000)
    },
    "block on `Groups`, 1,000 of 8 to 200": groups,
    "block with a smooth cutoff, tile": partial(option, cutoff=2.0),
    "block with `RMSNorm`, tile": partial(option, norm=nn.RMSNorm),
    "block with `qk_norm`, tile": partial(option, qk_norm=True),
    "block with `layer_scale`, tile": partial(option, layer_scale=0.1),
    "block with `gated`, tile": partial(option, gated=True, act="silu", mlp_ratio=8 / 3),
}
