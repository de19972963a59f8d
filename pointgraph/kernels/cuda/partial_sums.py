"""Adding up, in a fixed order, the parts of a sum that several programs shared."""

import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch

_CELLS = 512  # Of a program.


@triton.jit(do_not_specialize=["splits"])
def _add_up(parts, out, splits, cells, WIDTH: tl.constexpr, STRIDE: tl.constexpr, CELLS: tl.constexpr):
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    total, part = tl.zeros([CELLS], tl.float32), parts + cell
    for _ in range(splits):
        total += tl.load(part, cell < cells, 0)
        part += cells
    tl.store(out + cell // WIDTH * STRIDE + cell % WIDTH, total.to(out.dtype.element_ty), cell < cells)


def add_up(parts: Tensor, out: Tensor) -> None:
    """`out[:] = parts.sum(0)` in one launch, for contiguous float32 `parts` and an `out` with contiguous rows."""
    if cells := out.numel():
        width = cells // out.shape[0]
        launch.launch(
            _add_up, -(-cells // _CELLS), out, parts, out, parts.shape[0], cells, width, out.stride(0), _CELLS
        )
