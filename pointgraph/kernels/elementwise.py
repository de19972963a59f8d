"""Activations and dropout in torch's operations, for the plain definitions and for kernels made of such operations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from pointgraph.kernels.operands import dropout_scale
from pointgraph.runtime.modes import has_values

ROW_STEP = 64
"""oneDNN compiles and keeps code for each shape, which makes memory creep up, so it gets only multiples of this."""

_aten = torch.ops.aten
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "identity": (lambda x: x, lambda grad, _: grad),
    "relu": (F.relu, partial(_aten.threshold_backward.default, threshold=0)),
    "silu": (F.silu, _aten.silu_backward.default),
    "gelu": (F.gelu, _aten.gelu_backward.default),
    "tanh gelu": (partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward.default, approximate="tanh")),
}
"""Each function, and its input's gradient given its output's and the input."""


def apply(function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    """One of `ACTIVATIONS`, kept from oneDNN unless the rows are a multiple of `ROW_STEP`."""
    if matrices[0].is_cpu and has_values(matrices[0]) and len(matrices[0]) % ROW_STEP:
        return function(*[matrix.t() for matrix in matrices]).t()  # It takes only contiguous input.
    return function(*matrices)


def draw_seeds(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Seeds for `seeded_dropout`, from torch's generator."""
    return torch.randint(2**31 - 1, shape, dtype=torch.int32, device=like.device)


def seeded_dropout(x: Tensor, row_seeds: Tensor, column_seeds: Tensor, p: float) -> Tensor:
    """Dropout on `(..., T, S)` matrices, given `(..., T)` and `(..., S)` seeds. Every kernel uses this hash.

    A cell's fate follows from its two seeds, so backward works it out again and no mask is stored. That also costs far
    less than drawing each cell from torch's serial generator.
    """
    mixed = (row_seeds[..., :, None] ^ column_seeds[..., None, :]) * 0x7FEB352D
    mixed = (mixed ^ (mixed >> 15 & 0x1FFFF)) * 0x2C1B3C6D
    return x * ((mixed >> 8 & 0xFFFFFF).float() >= p * 2**24) * dropout_scale(p)
