"""Every layer with every kind of pattern, for tests that must hold over all of them."""

from typing import Any, NamedTuple

import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv

import pointgraph as pg
from tests.reference import DIM, HEADS, ragged, random_edges


class Case(NamedTuple):
    module: torch.nn.Module
    x: torch.Tensor
    keywords: dict[str, Any]

    def __call__(self, module=None, x=None):
        return (self.module if module is None else module)(self.x if x is None else x, **self.keywords)


class OnData(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, pos, sizes):
        clouds = [Data(x=part, pos=where) for part, where in zip(x.split(sizes), pos.split(sizes), strict=True)]
        return self.layer(Batch.from_data_list(clouds)).x


def block(**options):
    return pg.TransformerBlock(DIM, HEADS, **options)


LAYERS = {
    "attention": lambda p=0.0, **options: pg.Attention(DIM, HEADS, attn_dropout=p, proj_dropout=p, **options),
    "block": lambda p=0.0, **options: block(dropout=p, attn_dropout=p, drop_path=p, **options),
    "encoder_layer": lambda p=0.0, **options: pg.TransformerEncoderLayer(
        DIM, HEADS, 32, p, batch_first=True, **options
    ),
    "encoder": lambda p=0.0, **options: pg.TransformerEncoder(LAYERS["block"](p, **options), 2, "layer_norm"),
}
DECODERS = {
    "decoder_layer": lambda p=0.0: pg.TransformerDecoderLayer(DIM, HEADS, 32, p, batch_first=True),
    "decoder": lambda p=0.0: pg.TransformerDecoder(DECODERS["decoder_layer"](p), 2),
}
STATIC = [
    *(f"{layer}-{pattern}" for layer in LAYERS for pattern in ("dense", "masked", "edges", "prepared")),
    *(f"{layer}-{pattern}" for layer in DECODERS for pattern in ("dense", "masked", "edges", "prepared")),
    "block-rope", "block-relative", "block-edge_dim", "conv-edges",
]  # fmt: skip
"""Cases whose shapes do not depend on values."""
DYNAMIC = [
    *(f"{layer}-{pattern}" for layer in LAYERS for pattern in ("ragged", "knn", "radius", "window")),
    "decoder_layer-ragged", "decoder-ragged", "block-conv", "unet-ragged",
]  # fmt: skip
ALL = STATIC + DYNAMIC


def build(name, p=0.0):
    layer, pattern = name.split("-")
    if layer in DECODERS:
        return DECODERS[layer](p)
    if layer == "conv":
        return pg.TransformerConv(DIM, DIM // HEADS, HEADS, dropout=p)
    if layer == "unet":
        return pg.PointUNet(DIM, DIM, 0.2, (DIM, DIM), 1, head_size=DIM // HEADS, neighborhoods=pg.KNN(4), drop_path=p)
    options = {
        "knn": lambda: {"neighborhood": pg.KNN(4)},
        "radius": lambda: {"neighborhood": pg.Radius(0.5)},
        "window": lambda: {"neighborhood": pg.Window(4)},
        "rope": lambda: {"pos_encoding": "rope"},
        "relative": lambda: {"pos_encoding": "relative"},
        "edge_dim": lambda: {"edge_dim": 3},
        "conv": lambda: {"conv": GCNConv(DIM, DIM), "neighborhood": pg.Global()},
    }.get(pattern, dict)()
    module = LAYERS[layer](p, **options)
    return OnData(module) if pattern in ("knn", "radius", "window") else module


def inputs(name, size=7, dtype=torch.float32):
    """`x` and the keywords to call the module with."""
    layer, pattern = name.split("-")
    sizes = [size, size + 4]
    x, pos, batch = ragged(sizes, dtype=dtype)
    dense = torch.randn(3, size, DIM, dtype=dtype)
    mask, padding = torch.randn(size, size, dtype=dtype), torch.arange(size) >= torch.tensor([[size], [2], [0]])
    edge_index = random_edges(batch, count=5 * size + 2)
    graph = pg.Graph(edge_index, len(x), batch) if pattern == "prepared" else edge_index
    if layer in DECODERS:
        queries = torch.randn(3, size - 2, DIM, dtype=dtype)
        if pattern in ("dense", "masked"):
            masks = {"memory_mask": mask[2:].clone(), "memory_key_padding_mask": padding} if pattern == "masked" else {}
            return queries, {"memory": dense, "pos": dense.flip(0), **masks}
        if pattern == "ragged":
            return queries[:2], {"memory": x, "memory_batch": batch}
        return x, {
            "memory": x.flip(1),
            "tgt_batch": batch,
            "memory_batch": batch,
            "tgt_mask": graph,
            "memory_mask": graph,
        }
    if pattern == "dense":
        return dense, {}
    if pattern == "masked":
        padding_name = "src_key_padding_mask" if layer.startswith("encoder") else "key_padding_mask"
        return dense, {"src_mask" if layer == "encoder_layer" else "mask": mask, padding_name: padding}
    if pattern in ("knn", "radius", "window"):
        return x, {"pos": pos, "sizes": sizes}
    if pattern == "ragged":
        return x, {"batch": batch, **({"pos": pos} if layer == "unet" else {})}
    extra = {
        "rope": {"pos": pos},
        "relative": {"pos": pos},
        "edge_dim": {"edge_attr": torch.randn(5 * size + 2, 3, dtype=dtype)},
    }
    return x, {"edge_index": graph, **({} if layer == "conv" else {"batch": batch}), **extra.get(pattern, {})}


def make(name, p=0.0, size=7, dtype=torch.float32):
    x, keywords = inputs(name, size, dtype)
    return Case(build(name, p).to(dtype), x.requires_grad_(), keywords)
