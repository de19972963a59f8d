"""Linears and MLPs: on our own tiles while the weights stay in the cache, or else on torch's products, in slices."""

import torch
from torch import Tensor

from pointgraph.kernels.cpu import sliced, tiled
from pointgraph.kernels.operands import Gradients, Projection, Results

SAVED = (0,)
MAX_TILED_WIDTH = 256
"""Forward and backward. A forward alone is on tiles up to twice that, given enough rows to share among threads."""
_LEAST_WIDE_ROWS = 512
_HAS_PRODUCTS = {
    torch.bfloat16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}
"""Without the processor's own, torch's products in these types are ten times slower than in float32."""


def _is_emulated(operands: Projection) -> bool:
    is_narrow = operands.residual is None or operands.residual.dtype is not torch.float64
    return not _HAS_PRODUCTS.get(operands.cast or operands.x.dtype, True) and is_narrow


def _widened(operands: Projection) -> Projection:
    """The same in float32."""
    fields = [each.float() if isinstance(each, Tensor) and each.is_floating_point() else each for each in operands]
    return Projection._make(fields)._replace(cast=None)


def _is_tiled(operands: Projection, width: int = 0) -> bool:
    x, residual = operands.x, operands.residual
    is_float32 = x.dtype is torch.float32 and operands.cast is None and (residual is None or residual.dtype is x.dtype)
    return is_float32 and x.shape[1] <= (width or MAX_TILED_WIDTH)


def _has_tiled_forward(operands: Projection) -> bool:
    return _is_tiled(operands) or (_is_tiled(operands, 2 * MAX_TILED_WIDTH) and len(operands.x) >= _LEAST_WIDE_ROWS)


def serves(operands: Projection) -> bool:
    """Whether this is faster than the plain definition. A compiler slices for itself."""
    if _is_emulated(operands):
        return True
    if torch.compiler.is_compiling():
        return _is_tiled(operands)
    return _has_tiled_forward(operands) or sliced.wins(operands)


def allocate(operands: Projection) -> Results:
    """Tiles recompute the hidden layer in backward. For torch's products, that costs more than keeping it does."""
    recomputes = _is_tiled(operands) or _is_emulated(operands)
    return operands.allocate(with_hidden=operands.trains and operands.out_weight is not None and not recomputes)


def forward(operands: Projection, results: list[Tensor | None]) -> None:
    if _is_emulated(operands):
        wide = _widened(operands)
        with torch.autocast("cpu", enabled=False):
            forward(wide, wide_results := wide.allocate(with_hidden=False))
        for piece, wide_piece in zip(results, wide_results, strict=True):
            if piece is not None and wide_piece is not None:
                piece.copy_(wide_piece)
    elif operands.x.shape[0]:
        (tiled if _has_tiled_forward(operands) else sliced).forward(operands, results)


def backward(operands: Projection, saved: Results, grad_results: Results, wanted: list[str]) -> Gradients:
    if not operands.x.shape[0]:
        return {name: torch.zeros_like(getattr(operands, name)) for name in wanted}
    grad_pieces = operands.grad_pieces(grad_results)
    if _is_emulated(operands):
        operands, grad_pieces = _widened(operands), [grad.float() for grad in grad_pieces]
    if _is_tiled(operands) and grad_pieces[0].dtype is torch.float32:
        return tiled.backward(operands, grad_pieces, wanted)
    return sliced.backward(operands, saved[0], grad_pieces, wanted)
