"""Whole models. Point Transformer V3's peer is `torch_pointcloud`'s, which on a CPU has no backward.

It has the same weights and voxels, runs on spconv, and takes its FlashAttention path with torch's fused attention in
that library's place, which is faster than its own path for CPUs. Both build their tables and orders in every call.
"""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.inputs import label, points
from benchmarks.timing import Contest, medians, peak_megabytes, with_backward
from pointgraph import PointTransformerV3, PointUNet
from pointgraph.models.ptv3.model import ORDERS

VOXEL_SIZE, PATCH_SIZE, CLASSES = 0.02, 1024, 20


def _room(channels: int, voxel_size: float = VOXEL_SIZE) -> tuple[Tensor, Tensor]:
    """Features and cells, in no order, as the authors' sampling leaves them."""
    cells = (points("room") / voxel_size).floor().long().unique(dim=0)
    return torch.randn(len(cells), channels), cells[torch.randperm(len(cells))]


def _attend_in_patches(packed: Tensor, bounds: Tensor, size: int, scale: float, *_: object) -> Tensor:
    """The patches of one cloud are equally long."""
    query, key, value = packed.float().unflatten(0, (len(bounds) - 1, -1)).permute(2, 0, 3, 1, 4)
    return scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2).flatten(0, 1)


def _z_order(*axes: Tensor, **_: object) -> Tensor:
    """By tables of bytes, as in `ocnn`, which the peer would call, but which needs torchvision."""
    spread = sum(((torch.arange(256) >> bit) & 1) << 3 * bit for bit in range(8))
    x, y, z = (spread[axis & 255] | spread[axis >> 8] << 24 for axis in axes)
    return x << 2 | y << 1 | z


def _ptv3(voxel_size: float, target: float | None, variant: str = "ptv3-1.5.1") -> Contest:
    from spconv import pytorch as spconv
    from torch_pointcloud.layers import serialized_attention
    from torch_pointcloud.models.point_transformer_v3 import PointTransformerV3Segmentation
    from torch_pointcloud.ops import serialization

    with mock.patch.object(serialized_attention, "_FLASH_ATTN_AVAILABLE", True):
        peer = PointTransformerV3Segmentation(
            6,
            CLASSES,
            serialization_orders=ORDERS,
            encoder_patch_size=(PATCH_SIZE,) * 5,
            decoder_patch_size=(PATCH_SIZE,) * 4,
            norm_kwargs={"eps": 1e-3},
            legacy=variant == "ptv3-1.5.1",
        ).eval()
    for module in peer.modules():
        if isinstance(module, spconv.SubMConv3d):
            module.train()  # In eval mode, spconv refuses a bias on the CPU.
    ours, (x, cells) = PointTransformerV3.from_checkpoint(peer.state_dict(), variant), _room(6, voxel_size)

    def run_peer() -> Tensor:
        attention = mock.patch.object(serialized_attention, "_flash_attend_qkv", _attend_in_patches)
        with attention, mock.patch.object(serialization, "octree_encode", _z_order):
            return peer(x, cells, torch.zeros(len(x), dtype=torch.long))

    return Contest(partial(ours, x, cells=cells), {"torch_pointcloud": run_peer}, (target, None))


def _prepared(source: str | int) -> Contest:
    model, pos = PointUNet(4, 3, 0.3), points(source)
    x = torch.randn(len(pos), 4)
    ours = partial(model, x, hierarchy=model.prepare(pos))
    return Contest(ours, {"itself without": partial(model, x, pos)}, inputs=list(model.parameters()))


CONTESTS: dict[str, Callable[[], Contest]] = {
    "PTv3, room at 2 cm": partial(_ptv3, VOXEL_SIZE, 2),
    "PTv3, room at 20 cm": partial(_ptv3, 0.2, None),
    **{f"`PointUNet` on a hierarchy, {label(source)}": partial(_prepared, source) for source in ("tile", 2000)},
}


def _cost(model: nn.Module, trains: bool) -> str:
    x, cells = _room(model.in_channels)
    call = partial(model.train(trains), x, cells=cells)
    call = with_backward(call, [*model.parameters()]) if trains else call
    with torch.set_grad_enabled(trains):
        return f"{medians([call])[0]:,.0f} ms, {peak_megabytes(call):,.0f} MB"


def figures() -> Iterator[tuple[str, str]]:
    """What the peer cannot run."""
    yield "PTv3 with backward", _cost(PointTransformerV3(6, CLASSES, VOXEL_SIZE), trains=True)
    litept = PointTransformerV3(6, CLASSES, VOXEL_SIZE, variant="litept")
    yield "LitePT-S forward", _cost(litept, trains=False)
    yield "LitePT-S with backward", _cost(litept, trains=True)
