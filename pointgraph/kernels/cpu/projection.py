"""Linears and MLPs: on our own tiles while the weights stay in the cache, or else on torch's products, in slices."""

import sys
from types import ModuleType

import torch
from torch import Tensor

from pointgraph.kernels.cpu import sliced, tiled
from pointgraph.kernels.operands import Gradients, Projection, Results

SAVED = (0,)
_THIS_FILE = sys.modules[__name__]
MAX_TILED_WIDTH = 256
"""Forward and backward. A forward alone is on tiles up to twice that, given enough rows to share among threads."""
_LEAST_WIDE_ROWS = 512
_HAS_PRODUCTS = {
    torch.bfloat16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}
"""Without the processor's own, torch's products in these types are ten times slower than in float32."""


def _is_emulated(operands: Projection) -> bool:
    return not _HAS_PRODUCTS.get(operands.cast or operands.x.dtype, True)


def _widened(operands: Projection) -> Projection:
    """The same in float32."""
    fields = [each.float() if isinstance(each, Tensor) and each.is_floating_point() else each for each in operands]
    return Projection._make(fields)._replace(cast=None)


def _has_tiled_forward(operands: Projection) -> bool:
    x = operands.x
    is_float32 = x.dtype is torch.float32 and operands.cast is None
    return is_float32 and x.shape[1] <= 2 * MAX_TILED_WIDTH and x.shape[0] >= _LEAST_WIDE_ROWS


def choose(operands: Projection, must_run: bool = False) -> ModuleType | None:
    """`tiled`, or this file for what is wide or not float32, or `None` if the plain definition is faster."""
    x = operands.x
    if x.dtype is torch.float32 and operands.cast is None and x.shape[1] <= MAX_TILED_WIDTH:
        return tiled
    if must_run or _is_emulated(operands):
        return _THIS_FILE
    if torch.compiler.is_compiling():  # A compiler slices for itself.
        return None
    return _THIS_FILE if _has_tiled_forward(operands) or sliced.wins(operands) else None


def allocate(operands: Projection) -> Results:
    """With torch's matmuls, recomputing the hidden layer in backward costs more than keeping it does."""
    return operands.allocate(operands.trains and operands.out_weight is not None and not _is_emulated(operands))


def forward(operands: Projection, results: list[Tensor | None]) -> None:
    if _is_emulated(operands):
        wide = _widened(operands)
        with torch.autocast("cpu", enabled=False):
            (tiled if choose(wide) is tiled else _THIS_FILE).forward(wide, wide_results := wide.allocate())
        for piece, wide_piece in zip(results, wide_results, strict=True):
            if piece is not None and wide_piece is not None:
                piece.copy_(wide_piece)
    elif operands.x.shape[0]:
        (tiled if _has_tiled_forward(operands) else sliced).forward(operands, results)


def backward(operands: Projection, saved: Results, grad_results: Results, wanted: list[str]) -> Gradients:
    if not operands.x.shape[0]:
        return {name: torch.zeros_like(getattr(operands, name)) for name in wanted}
    if _is_emulated(operands):
        operands, grad_results = _widened(operands), [grad if grad is None else grad.float() for grad in grad_results]
        if choose(operands) is tiled:
            return tiled.backward(operands, saved, grad_results, wanted)
    return sliced.backward(operands, saved[0], operands.grad_pieces(grad_results), wanted)
