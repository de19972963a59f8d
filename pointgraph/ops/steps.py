"""Per-token operations with explicit gradients, which `rowwise` chains."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pointgraph.modes import autocast_dtype

# oneDNN uses the full vector width on every x86 processor, where the default BLAS does so only on Intel's.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_ONEDNN_MIN_WORK = 2**22  # Multiply-adds below which its call costs more than it saves.
ROW_STEP = 64
"""oneDNN compiles for each shape, so it gets only multiples of this many rows."""

Parameters = Sequence[Any]


def _uses_onednn(rows: Tensor, columns: int) -> bool:
    if not _HAS_ONEDNN or rows.dtype != torch.float32 or torch.is_grad_enabled():
        return False
    return rows.numel() * columns >= _ONEDNN_MIN_WORK and bool(torch.backends.mkldnn.enabled)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _whole_steps(x: Tensor) -> Tensor:
    spare = -x.shape[0] % ROW_STEP
    return torch.cat([x, x.new_zeros(spare, x.shape[1])]) if spare else x


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _uses_onednn(x, weight.shape[0]):
        return F.linear(x, weight, bias)
    return _onednn_linear(_whole_steps(x), weight, bias)[: x.shape[0]]


def _weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x`. oneDNN copies its first operand, so that is the narrower one."""
    if not _uses_onednn(x, grad.shape[1]):
        return grad.t() @ x
    grad, x = _whole_steps(grad), _whole_steps(x)
    return _onednn_linear(grad.t(), x.t()) if grad.shape[1] <= x.shape[1] else _onednn_linear(x.t(), grad.t()).t()


class Step(ABC):
    """One operation on the rows `span` of a matrix. With gradients enabled, `forward` is differentiable."""

    kind: str
    """What the chain kernel calls it."""
    inputs: int
    outputs: int
    work = 0
    """Multiply-adds for each row, in matrix products."""
    number = 0.0
    """A norm's epsilon, or dropout's factor."""
    tensors: tuple[Tensor | None, Tensor | None] = None, None
    """Its weight or mask, and its bias, which come back as `parameters`."""
    dtype = torch.float32
    """The type that the chain kernel reads them as."""

    def __init__(self, width: int) -> None:
        self.inputs = self.outputs = width

    def take_tensors(self) -> tuple[Tensor | None, ...]:
        """Hand `tensors` over to autograd, which frees them after backward or under checkpointing."""
        tensors, self.tensors = self.tensors, (None, None)
        return tensors

    def prepare(self, parameters: Parameters) -> Parameters:
        """Work to do once for all slices."""
        return parameters

    @abstractmethod
    def forward(self, x: Tensor, parameters: Parameters, span: slice) -> tuple[Tensor, Any]:
        """The result, and anything besides `x` that `backward` needs."""

    @abstractmethod
    def backward(self, grad: Tensor, x: Tensor, memo: Any, parameters: Parameters, span: slice) -> Sequence[Any]:
        """The gradients of `x` and, if it has parameters, of both of `tensors`."""


class Linear(Step):
    kind = "linear"

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.tensors, (self.outputs, self.inputs), self.work = (weight, bias), weight.shape, weight.numel()
        self.cast = autocast_dtype(weight)
        self.trains = weight.requires_grad

    def prepare(self, parameters: Parameters) -> Parameters:
        return [tensor if tensor is None or self.cast is None else tensor.to(self.cast) for tensor in parameters]

    def forward(self, x: Tensor, parameters: Parameters, span: slice) -> tuple[Tensor, Any]:
        return _linear(x if self.cast is None else x.to(self.cast), *parameters), None

    def backward(self, grad: Tensor, x: Tensor, memo: Any, parameters: Parameters, span: slice) -> Sequence[Any]:
        weight, bias = parameters
        grad = grad.to(weight.dtype)
        grad_weight = _weight_grad(grad, x.to(weight.dtype)) if self.trains else None
        return _linear(grad, weight.t()).to(x.dtype), grad_weight, None if bias is None else grad.sum(0)


class LayerNorm(Step):
    kind = "norm"

    def __init__(self, width: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
        self.inputs, self.outputs, self.tensors, self.number = width, width, (weight, bias), eps

    def forward(self, x: Tensor, parameters: Parameters, span: slice) -> tuple[Tensor, Any]:
        out, *statistics = torch.native_layer_norm(x, x.shape[1:], parameters[0], parameters[1], self.number)
        return out, statistics

    def backward(self, grad: Tensor, x: Tensor, memo: Any, parameters: Parameters, span: slice) -> Sequence[Any]:
        wanted = [True, *(tensor is not None for tensor in parameters)]
        return torch.ops.aten.native_layer_norm_backward.default(grad, x, x.shape[1:], *memo, *parameters, wanted)


class GELU(Step):
    kind, approximate = "gelu", "none"

    def forward(self, x: Tensor, parameters: Parameters, span: slice) -> tuple[Tensor, Any]:
        return F.gelu(x, approximate=self.approximate), None

    def backward(self, grad: Tensor, x: Tensor, memo: Any, parameters: Parameters, span: slice) -> Sequence[Any]:
        return [torch.ops.aten.gelu_backward.default(grad, x, approximate=self.approximate)]


class TanhGELU(GELU):
    kind, approximate = "tanh gelu", "tanh"


class ReLU(Step):
    kind = "relu"

    def forward(self, x: Tensor, parameters: Parameters, span: slice) -> tuple[Tensor, Any]:
        return x.relu(), None

    def backward(self, grad: Tensor, x: Tensor, memo: Any, parameters: Parameters, span: slice) -> Sequence[Any]:
        return [torch.ops.aten.threshold_backward.default(grad, x, 0)]


class SiLU(Step):
    kind = "silu"

    def forward(self, x: Tensor, parameters: Parameters, span: slice) -> tuple[Tensor, Any]:
        return F.silu(x), None

    def backward(self, grad: Tensor, x: Tensor, memo: Any, parameters: Parameters, span: slice) -> Sequence[Any]:
        return [torch.ops.aten.silu_backward.default(grad, x)]


class Drop(Step):
    """Zero whatever the bool `keep`, `(N, C)` or `(N, 1)`, leaves out, and multiply the rest by `factor`."""

    kind, dtype = "drop", torch.bool

    def __init__(self, width: int, keep: Tensor, factor: float) -> None:
        self.inputs, self.outputs, self.tensors, self.number = keep.shape[1], width, (keep, None), factor

    def forward(self, x: Tensor, parameters: Parameters, span: slice) -> tuple[Tensor, Any]:
        return (x * parameters[0][span]).mul_(self.number), None

    def backward(self, grad: Tensor, x: Tensor, memo: Any, parameters: Parameters, span: slice) -> Sequence[Any]:
        return [self.forward(grad, parameters, span)[0]]
