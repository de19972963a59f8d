"""`VoxelConv` beside spconv, each building its table in every call. On a CPU, spconv has no backward.

spconv gets torch's number of threads too, although its results are only reliable on one.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from benchmarks.inputs import points
from benchmarks.timing import Call, Contest
from pointgraph import VoxelConv


def calls(
    spconv: ModuleType,
    pos: Tensor,
    voxel_size: float,
    inputs: int,
    outputs: int,
    size: int = 3,
    dtype: torch.dtype = torch.float32,
) -> tuple[Call, Call, list[Tensor]]:
    """Our convolution and the peer's, with the same weights, and what to differentiate."""
    cells = (pos / voxel_size).floor().long().unique(dim=0)
    x = torch.randn(len(cells), inputs, dtype=dtype, requires_grad=True)
    ours, peer = VoxelConv(inputs, outputs, size).to(dtype), spconv.SubMConv3d(inputs, outputs, size).to(dtype)
    peer.load_state_dict(ours.state_dict())
    indices, shape = torch.nn.functional.pad(cells, (1, 0)).int(), (cells.amax(0) + 1).tolist()

    def run_peer() -> Tensor:
        return peer(spconv.SparseConvTensor(x, indices, shape, batch_size=1)).features

    return partial(ours, x, cells), run_peer, [x, *ours.parameters(), *peer.parameters()]


def _contest(scan: str, voxel_size: float, inputs: int, outputs: int, size: int = 3) -> Contest:
    from spconv import pytorch as spconv

    ours, peer, _ = calls(spconv, points(scan), voxel_size, inputs, outputs, size)
    return Contest(ours, {"spconv": peer}, (2, None))


CONTESTS: dict[str, Callable[[], Contest]] = {
    **{
        f"`VoxelConv`, {scan} at {centimetres} cm, {width} channels": partial(
            _contest, scan, centimetres / 100, width, width
        )
        for scan, centimetres, widths in [
            ("room", 2, (32, 64, 128, 256)),
            ("sweep", 5, (32, 256)),
            ("room", 64, (512,)),
        ]
        for width in widths
    },
    "`VoxelConv`, room at 2 cm, 5 x 5 x 5 stem": partial(_contest, "room", 0.02, 6, 32, 5),
}
