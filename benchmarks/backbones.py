"""The GPU's rows for backbones and their windows, beside torch's variable-length FlashAttention.

The backbones' peer is `torch_pointcloud`'s Point Transformer V3 on `spconv-triton` and that FlashAttention. The type is
float16, since the peer knows no other. Both sides build their kernel maps and orders in every call. On a CPU, where the
rows only show that they run, spconv and `scaled_dot_product_attention` stand in, and the peer has no backward.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

import pointgraph as pg
from benchmarks import models
from benchmarks.timing import Call, Contest


def _flash_attention(packed: Tensor, bounds: Tensor, longest: int, scale: float, *_: object) -> Tensor:
    """On `(N, 3, h, d)` queries, keys and values."""
    if packed.is_cpu:
        return models._attend_in_patches(packed, bounds, longest, scale).to(packed.dtype)
    return varlen_attn(*packed.unbind(1), bounds, bounds, longest, longest, scale=scale)


def windows(pos: Tensor, heads: int, size: int, target: float | None) -> Contest:
    """Runs of 1,024 along a curve. The peer gathers its rows into that order, and its result back."""
    pos = pos[: len(pos) // models.PATCH_SIZE * models.PATCH_SIZE]
    packed = torch.randn(len(pos), 3, heads, size, dtype=torch.float16, requires_grad=True)
    pattern = pg.CurvePatches(models.PATCH_SIZE)((pos / 0.1).floor().long())
    bounds, order = pattern.queries.layout
    bounds, inverse = bounds.int(), order.argsort()

    def ours() -> Tensor:
        return pg.functional.attention(*packed.unbind(1), pattern)

    def peer() -> Tensor:
        gathered = packed.index_select(0, order)
        return _flash_attention(gathered, bounds, models.PATCH_SIZE, size**-0.5).index_select(0, inverse)

    torch.testing.assert_close(ours(), peer(), atol=4e-3, rtol=4e-3)
    return Contest(ours, {"a gather and FlashAttention": peer}, (target, target), [packed])


def _spconv(on_gpu: bool) -> ModuleType:
    """`spconv-triton` takes the name that the peer imports."""
    if on_gpu:
        sys.modules["spconv"] = import_module("spconv_triton")
        sys.modules["spconv.pytorch"] = import_module("spconv_triton.pytorch")
    return import_module("spconv.pytorch")


def _in_mode(model: nn.Module, call: Call, always_training: type | tuple[()] = ()) -> Call:
    """`call`, with `model` in training mode exactly when gradients are recorded."""

    def set_mode() -> None:
        for module in model.modules():
            module.training = torch.is_grad_enabled() or isinstance(module, always_training)

    def run() -> object:
        if model.training != torch.is_grad_enabled():
            set_mode()
        return call()

    set_mode()
    return run


def _peer(x: Tensor, cells: Tensor) -> tuple[nn.Module, Call]:
    spconv = _spconv(x.is_cuda)
    from torch_pointcloud.layers import serialized_attention
    from torch_pointcloud.models.point_transformer_v3 import PointTransformerV3Segmentation
    from torch_pointcloud.ops import serialization

    with mock.patch.object(serialized_attention, "_FLASH_ATTN_AVAILABLE", True):
        peer = PointTransformerV3Segmentation(
            x.shape[1],
            models.CLASSES,
            serialization_orders=models.ORDERS,
            encoder_patch_size=(models.PATCH_SIZE,) * 5,
            decoder_patch_size=(models.PATCH_SIZE,) * 4,
        )
    batch = torch.zeros(len(x), dtype=torch.long)

    def run() -> Tensor:
        attention = mock.patch.object(serialized_attention, "_flash_attend_qkv", _flash_attention)
        with attention, mock.patch.object(serialization, "octree_encode", models._z_order):
            return peer(x, cells, batch)

    return peer, _in_mode(peer, run, always_training=spconv.SubMConv3d)  # In eval mode it would ignore autocast.


def our_backbone(pos: Tensor, variant: str) -> tuple[nn.Module, Call, Tensor, Tensor]:
    """A model and its call, then its features and its cells of 0.1 m, which are in no order."""
    cells = (pos / 0.1).floor().long().unique(dim=0)
    x, cells = torch.randn(len(cells), 6), cells[torch.randperm(len(cells))]
    model = pg.PointTransformerV3(6, models.CLASSES, 0.1, variant=variant)
    return model, _in_mode(model, partial(model, x, cells=cells)), x, cells


def backbone(pos: Tensor, variant: str, targets: tuple[float | None, float | None]) -> Contest:
    """LitePT has no other implementation to install, so its peer is that PTv3 too."""
    model, ours, x, cells = our_backbone(pos, variant)
    peer, run_peer = _peer(x, cells)
    cast = torch.autocast(x.device.type, torch.float16, enabled=x.is_cuda)
    inputs = [*model.parameters(), *peer.parameters()] if x.is_cuda else []
    return Contest(cast(ours), {"torch_pointcloud's PTv3": cast(run_peer)}, targets, inputs)
