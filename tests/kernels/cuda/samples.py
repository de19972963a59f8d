"""Small kernels to launch."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def copy(out, pair, count, BLOCK: tl.constexpr):
    place = tl.arange(0, BLOCK)
    tl.store(out + place, 0 if pair.source is None else tl.load(pair.source + place * pair.step), place < count)


@triton.jit
def square(matrix, SIDE: tl.constexpr):
    cells = matrix + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(cells, tl.dot(tl.load(cells), tl.load(cells)))
