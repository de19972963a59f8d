"""The GPU's rows: k = 16, heads of 16 channels, and bfloat16 (autocast for layers). On a CPU the inputs shrink."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor

import pointgraph as pg
from benchmarks import backbones, convolution
from benchmarks.inputs import SCANS, cloud_ids, points
from benchmarks.peers import Block, ConvAttention, MessageAttention, PaddedAttention, compiled
from benchmarks.timing import Call, Contest, medians, with_backward

HAS_SCANS = "POINTGRAPH_DATA" in os.environ and find_spec("laspy") is not None


def _shrunk(count: int) -> int:
    return max(count // 100, 1) if torch.get_default_device().type == "cpu" else count


@cache
def _survey(count: int) -> Tensor:
    """The aerial tiles side by side in file order, or generated terrain without them."""
    if not HAS_SCANS:
        return points(_shrunk(count))
    tiles, count = [points(name) for name in SCANS if name.startswith("tile")], _shrunk(count)
    places = range(count // min(map(len, tiles)) + 1)
    return torch.cat([tiles[n % len(tiles)] + torch.tensor([n % 12, n // 12, 0]) * 50.0 for n in places])[:count]


def _with_a_hub() -> Tensor:
    """The sweep, or as many generated points of which as many share one spot."""
    return (
        points("sweep")
        if "POINTGRAPH_DATA" in os.environ
        else points(70_000)[(torch.arange(70_000) - 5106).clamp(min=0)]
    )


def _autocast(contest: Contest, enabled: bool = True) -> Contest:
    cast = torch.autocast(torch.get_default_device().type, torch.bfloat16, enabled=enabled)
    return replace(contest, ours=cast(contest.ours), peers={name: cast(call) for name, call in contest.peers.items()})


def _attention(pos: Tensor) -> Contest:
    edge_index = pg.knn_graph(pos, 16, loop=True)
    tensors = [torch.randn(len(pos), 8, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    ours = partial(pg.functional.attention, *tensors, pg.Graph(edge_index, len(pos)))
    return Contest(ours, {"PyG compiled": compiled(MessageAttention(), *tensors, edge_index)}, (7.5, 15), tensors)


def _block(count: int, dim: int, targets: tuple = (None, None), **options: object) -> Contest:
    """Without a neighbourhood, the graph is prepared. With a position encoding, the peer is the block without."""
    pos = _survey(count)
    x, edge_index = torch.randn(len(pos), dim, requires_grad=True), pg.knn_graph(pos, 16, loop=True)
    graph = None if "neighborhood" in options else pg.Graph(edge_index, len(pos))
    ours = pg.TransformerBlock(dim, dim // 16, **options)
    if "pos_encoding" in options:
        peer = pg.TransformerBlock(dim, dim // 16)
        peers: dict[str, Call] = {"our plain block": partial(peer, x, graph)}
    else:
        peer = Block(ConvAttention, dim, dim // 16)
        peers = {"PyG compiled": compiled(peer, x, edge_index)}
    return _autocast(
        Contest(partial(ours, x, graph, pos=pos), peers, targets, [x, *ours.parameters(), *peer.parameters()])
    )


def _clouds(count: int, smallest: int, largest: int, in_float32: bool) -> Contest:
    is_skewed = count < 100
    batch = cloud_ids(count, smallest, max(_shrunk(largest), 64), is_skewed)
    x, ours, peer = (
        torch.randn(len(batch), 128, requires_grad=True),
        pg.Attention(128, 4, True),
        PaddedAttention(128, 4),
    )
    inputs = [x, *ours.parameters(), *peer.parameters()]
    return _autocast(
        Contest(partial(ours, x, batch=batch), {"padding": partial(peer, x, batch)}, (2, 2), inputs), not in_float32
    )


def _dense() -> Contest:
    x, settings = torch.randn(_shrunk(32), 512, 384, requires_grad=True), (384, 6, 1536, 0.0)
    ours = pg.TransformerEncoderLayer(*settings, batch_first=True).eval()
    peer = torch.nn.TransformerEncoderLayer(*settings, norm_first=True, batch_first=True).eval()
    inputs = [x, *ours.parameters(), *peer.parameters()]
    return _autocast(Contest(partial(ours, x), {"torch.nn": partial(peer, x)}, (0.95, 0.95), inputs))


def _convolution(width: int) -> Contest:
    """At 0.3 m, tables included. The type is float16, since the peer's autocast knows no other."""
    from spconv_triton import pytorch as spconv

    ours, peer, inputs = convolution.calls(spconv, _survey(10**6), 0.3, width, width, dtype=torch.float16)
    return Contest(ours, {"spconv-triton": peer}, (1, 1), inputs)


CONTESTS: dict[str, Callable[[], Contest]] = {
    "`attention`, 1M points": lambda: _attention(_survey(10**6)),
    "block, 1M x 128": partial(_block, 10**6, 128, (4.7, 5.9)),
    **{
        f"block with `{name}`, 1M x 128": partial(_block, 10**6, 128, (1 / 1.35, 1 / 1.35), pos_encoding=name)
        for name in ("relative", "rope")
    },
    "block, 30k x 64": partial(_block, 30_000, 64, (1.75, 1.55)),
    **{f"block, 100k x {dim}": partial(_block, 10**5, dim) for dim in (32, 64, 128, 256, 512)},
    "windows of 1,024, 1M points, 4 heads of 16": lambda: backbones.windows(_survey(10**6), 4, 16, target=2),
    "windows of 1,024, 1M points, 4 heads of 64": lambda: backbones.windows(_survey(10**6), 4, 64, target=None),
    **{
        f"{count:,} clouds of {smallest} to {largest:,}{suffix}": partial(
            _clouds, count, smallest, largest, bool(suffix)
        )
        for count, smallest, largest in [(1000, 8, 64), (64, 50, 10_000)]
        for suffix in ("", ", float32")
    },
    "dense encoder layer, (32, 512, 384)": _dense,
}
ON_GPU = torch.get_default_device().type == "cuda"
if find_spec("spconv_triton") and ON_GPU:  # It refuses CPU tensors.
    CONTESTS |= {f"`VoxelConv`, 1M points, {width} channels": partial(_convolution, width) for width in (32, 256)}
BACKBONES = {"PTv3": ("ptv3", (3, 2)), "LitePT-S": ("litept", (None, None))}
"""Each one's variant and targets."""
HAS_BACKBONE_PEER = find_spec("torch_pointcloud") and find_spec("spconv_triton" if ON_GPU else "spconv")


def _backbone(name: str, count: int) -> Contest:
    return backbones.backbone(_survey(count), *BACKBONES[name])


if HAS_BACKBONE_PEER:
    CONTESTS |= {
        f"{name}, {count:,} points": partial(_backbone, name, count) for name in BACKBONES for count in (10**5, 400_000)
    }


def _both_passes(call: Call, inputs: list[Tensor]) -> str:
    forward, both = medians([torch.no_grad()(call), with_backward(call, inputs)])
    return f"{forward:.2f} ms, {both:.2f} ms with backward"


def _layers() -> Iterator[tuple[str, str]]:
    survey = _survey(10**6)
    orders = {
        "1M points in curve order": survey[pg.curve_order(survey)],
        "1M points shuffled": survey[torch.randperm(len(survey))],
    }
    for name, pos in (orders | {"one point the neighbour of 5,107": _with_a_hub()}).items():
        contest = _attention(pos)
        yield f"`attention`, {name}", _both_passes(contest.ours, contest.inputs)
    for neighborhood in pg.KNN(16), pg.Window(256):
        contest = _block(30_000, 64, neighborhood=neighborhood)
        yield f"block, 30k x 64, `{type(neighborhood).__name__}`", _both_passes(contest.ours, contest.inputs)
    for count in 50_000, 400_000:
        pos, model = _survey(count), pg.PointUNet(4, 3, 0.1)
        contest = _autocast(Contest(partial(model, torch.randn(len(pos), 4), pos), {}))
        yield f"`PointUNet`, {count:,} points", _both_passes(contest.ours, list(model.parameters()))
    for name, (variant, _) in {} if HAS_BACKBONE_PEER else BACKBONES.items():
        model, call, _, _ = backbones.our_backbone(_survey(400_000), variant)
        yield f"{name}, 400,000 points", _both_passes(_autocast(Contest(call, {})).ours, list(model.parameters()))


def _geometry() -> Iterator[tuple[str, dict[str, Call]]]:
    for count, k in (10**5, 16), (10**6, 16), (10**6, 32), (10**7, 16):
        yield f"`knn_graph`, {count:,} points, k = {k}", {"": partial(pg.knn_graph, _survey(count), k, loop=True)}
    yield "`curve_order`, 1M points", {"": partial(pg.curve_order, _survey(10**6))}
    for count, size in (32, 2048), (8, 8192):
        pos, batch = torch.rand(count, size, 3), torch.arange(count).repeat_interleave(size)
        calls: dict[str, Call] = {"": partial(pg.fps, pos.flatten(0, 1), batch, 0.25)}
        if find_spec("torch_fps"):
            from torch_fps import farthest_point_sampling

            calls[" for `torch-fps`"] = partial(farthest_point_sampling, pos, pos[..., 0] >= 0, size // 4)
        yield f"`fps`, {count} clouds of {size:,} to {size // 4:,}", calls


def figures() -> Iterator[tuple[str, str]]:
    yield "Points", "The aerial tiles, side by side" if HAS_SCANS else "Generated terrain"
    yield from _layers()
    for name, calls in _geometry():
        yield (
            name,
            "; ".join(f"{ms:.2f} ms{whose}" for whose, ms in zip(calls, medians([*calls.values()]), strict=True)),
        )
