"""Attention over whole clouds and windows: ragged and dense input."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch_geometric.utils import to_dense_batch

import pointgraph as pg
from benchmarks.inputs import cloud_ids, points
from benchmarks.peers import Block, LoopAttention, PaddedAttention, WindowAttention
from benchmarks.timing import Contest

NEVER_SLOWER = (0.95, 0.95)


def _trained(*modules: nn.Module) -> list[torch.Tensor]:
    return [parameter for module in modules for parameter in module.parameters()]


def ragged(
    shape: tuple, targets: tuple = NEVER_SLOWER, pads: bool = False, dtype: torch.dtype = torch.float32
) -> Contest:
    """128 channels, 4 heads. The peer `pads` the clouds, or else loops over them."""
    batch = cloud_ids(*shape)
    x, ours = torch.randn(len(batch), 128, dtype=dtype, requires_grad=True), pg.Attention(128, 4, True).to(dtype)
    peer = (PaddedAttention if pads else LoopAttention)(128, 4).to(dtype)
    peers = {"padding" if pads else "SDPA loop": partial(peer, x, batch if pads else batch.bincount().tolist())}
    return Contest(lambda: ours(x, batch=batch), peers, targets, [x, *_trained(ours, peer)])


def windows(size: int) -> Contest:
    pos = points("tile")
    x, order, pattern = torch.randn(len(pos), 64, requires_grad=True), pg.curve_order(pos), pg.Window(size)(pos)
    ours, peer = pg.TransformerBlock(64, 4), Block(WindowAttention, 64, 4)
    peers = {"batched SDPA": partial(peer, x, order, size)}
    return Contest(partial(ours, x, pattern), peers, NEVER_SLOWER, [x, *_trained(ours, peer)])


def dense(
    kind: str,
    shape: tuple[int, int, int],
    targets: tuple = NEVER_SLOWER,
    masked: bool = False,
    dropout: float = 0.0,
    only: str | None = None,
) -> Contest:
    """Against every peer, or `only` one. Without `dropout`, eval mode lets `torch.nn` take its fused path."""
    from torch_pointcloud import layers as pointcloud

    _, length, dim = shape
    heads, x = max(dim // 64, 4), torch.randn(shape, requires_grad=True)
    by_length = x.detach().transpose(0, 1).contiguous().requires_grad_()
    mask = (torch.rand(length, length) < 0.3).fill_diagonal_(False) if masked else None
    detr = dim, heads, 4 * dim, dropout
    encoder_layer = nn.TransformerEncoderLayer(*detr, norm_first=True, batch_first=True)
    ours, peers = {
        "Attention": lambda: (pg.Attention(dim, heads), {"torch_pointcloud": pointcloud.Attention(dim, heads)}),
        "block": lambda: (
            pg.TransformerBlock(dim, heads),
            {
                "torch.nn": nn.TransformerEncoderLayer(*detr, activation="gelu", norm_first=True, batch_first=True),
                "torch_pointcloud": pointcloud.TransformerBlock(dim, heads),
            },
        ),
        "encoder layer": lambda: (
            pg.TransformerEncoderLayer(*detr, batch_first=True),
            {"torch.nn": encoder_layer, "torch_pointcloud": pointcloud.TransformerEncoderLayer(*detr)},
        ),
        "encoder": lambda: (
            pg.TransformerEncoder(encoder_layer, 4),
            {"torch.nn": nn.TransformerEncoder(encoder_layer, 4, enable_nested_tensor=False)},
        ),
        "decoder layer": lambda: (
            pg.TransformerDecoderLayer(*detr),
            {
                "torch.nn": nn.TransformerDecoderLayer(*detr, norm_first=True),
                "torch_pointcloud": pointcloud.TransformerDecoderLayer(*detr),
            },
        ),
    }[kind]()

    def call(name: str, module: nn.Module) -> Callable[[], object]:
        module.train(dropout > 0)
        if kind == "decoder layer":
            return partial(module, by_length[:128], by_length)
        return partial(module, by_length if (kind, name) == ("encoder layer", "torch_pointcloud") else x, mask)

    calls = {name: call(name, module) for name, module in peers.items() if only in (None, name)}
    return Contest(call("ours", ours), calls, targets, [x, by_length, *_trained(ours, *peers.values())])


def detector_decoder() -> Contest:
    batch = cloud_ids(8, 200, 4000, skewed=True)
    tgt, memory = torch.randn(8, 128, 128, requires_grad=True), torch.randn(len(batch), 128, requires_grad=True)
    template = nn.TransformerDecoderLayer(128, 4, 256, 0.0, batch_first=True)
    ours, peer = pg.TransformerDecoder(template, 3), nn.TransformerDecoder(template, 3)

    def padded() -> torch.Tensor:
        dense, real = to_dense_batch(memory, batch)
        return peer(tgt, dense, memory_key_padding_mask=~real)

    inputs = [tgt, memory, *_trained(ours, peer)]
    return Contest(lambda: ours(tgt, memory, memory_batch=batch), {"torch.nn": padded}, NEVER_SLOWER, inputs)


CONTESTS: dict[str, Callable[[], Contest]] = {
    "32 clouds of 50 to 4,000": partial(ragged, (32, 50, 4000, True), (7, 7), pads=True),
    "1,000 clouds of 8 to 64": partial(ragged, (1000, 8, 64), (3, 3), pads=True),
    "32 clouds of 50 to 4,000, against a loop": partial(ragged, (32, 50, 4000, True), (1.5, 1.5)),
    "1,000 clouds of 8 to 64, against a loop": partial(ragged, (1000, 8, 64)),
    "8 clouds of 900 to 1,100, against a loop": partial(ragged, (8, 900, 1100)),
    "4 clouds of 20 to 80, against a loop": partial(ragged, (4, 20, 80)),
    **{f"block, tile, `Window({size})`": partial(windows, size) for size in (64, 512, 1024)},
    "decoder of 3, dense queries, ragged memory": detector_decoder,
    "dense block, (2, 2048, 384)": partial(dense, "block", (2, 2048, 384), (2, 2), only="torch_pointcloud"),
    "dense block, (2, 2048, 384), against torch.nn": partial(dense, "block", (2, 2048, 384), only="torch.nn"),
    **{f"dense block, {shape}": partial(dense, "block", shape) for shape in [(8, 512, 768), (32, 128, 384)]},
    **{
        f"dense {kind}, {shape}": partial(dense, kind, shape)
        for shape in [(2, 64, 384), (8, 512, 128)]
        for kind in ("block", "encoder layer", "decoder layer")
    },
    "dense encoder layer, (2, 24, 64)": partial(dense, "encoder layer", (2, 24, 64), (1 / 1.1, None), only="torch.nn"),
    "dense Attention, (2, 64, 384)": partial(dense, "Attention", (2, 64, 384)),
    "dense encoder, (8, 512, 128)": partial(dense, "encoder", (8, 512, 128)),
    "dense encoder layer, (4, 100, 256)": partial(dense, "encoder layer", (4, 100, 256)),
    "dense encoder layer, (8, 512, 128), dropout 0.1": partial(dense, "encoder layer", (8, 512, 128), dropout=0.1),
    "dense encoder layer, (8, 512, 128), bool mask": partial(dense, "encoder layer", (8, 512, 128), masked=True),
}
