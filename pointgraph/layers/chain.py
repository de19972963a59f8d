"""Apply a layer's per-token modules in turn.

On the CPU, runs of ordinary modules are fused by `rowwise`. Anything else (a subclass, a module with hooks, an
adapter) is called as it is, on all rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from pointgraph import kernels
from pointgraph.layers.gelu import GELU
from pointgraph.modes import is_eager_cpu
from pointgraph.ops import compiled_chain, rowwise, sliced_chain, steps

Part = Callable[[Tensor], Tensor] | None
_MIN_WORK = 2**22  # Rows x channels squared, below which slicing costs more than it saves.
_PLAIN_TENSORS = (Tensor, nn.Parameter)
_GELUS = {"none": steps.GELU, "tanh": steps.TanhGELU}
_FUNCTIONS = (F.gelu, steps.GELU), (F.relu, steps.ReLU), (F.silu, steps.SiLU)


@dataclass
class Affine:
    """A linear map that is not a module of its own."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass
class Dropout:
    """Dropout that is not a module of its own. `keep`, if given, is the `(N, 1)` choice of rows."""

    p: float
    keep: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p) if self.keep is None else x * self.keep * kernels.dropout_scale(self.p)


def is_untouched(module: nn.Module) -> bool:
    """Whether nobody would notice if the module's work were done without calling it."""
    shared = nn.modules.module
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        or shared._global_forward_hooks or shared._global_forward_pre_hooks or shared._global_backward_hooks
        or shared._global_backward_pre_hooks or "forward" in module.__dict__
    )  # fmt: skip


def linear_weight(linear: Any, features: Tensor) -> Tensor:
    """The matrix of a linear module without bias that takes `features`.

    It is read off a call, so that lazy initialisation, pruning and adapters all take effect.
    """
    return linear(torch.eye(features.shape[1], dtype=features.dtype, device=features.device)).t()


def apply_chain(x: Tensor, *parts: Part, residual: Tensor | None = None, pieces: int = 1) -> tuple[Tensor, ...]:
    """`residual + parts(x)` for `(N, C)` rows, its columns split into `pieces` tensors."""
    if is_eager_cpu(x) and not is_in_torch_dispatch_mode():
        compiles = compiled_chain.suits(x)
        if compiles or x.numel() * x.shape[1] >= _MIN_WORK:
            # Few rows are in the cache anyway, so slicing would gain nothing: only their products are taken over.
            chain = _Chain(x, fuses_elementwise=compiles or x.shape[0] > sliced_chain.MIN_ROWS)
            chain.add(parts)
            return chain.finish(residual, pieces)
    for part in parts:
        x = x if part is None else part(x)
    return _finish(x, residual, pieces)


def _finish(x: Tensor, residual: Tensor | None, pieces: int) -> tuple[Tensor, ...]:
    x = x if residual is None else residual + x
    return (x,) if pieces == 1 else x.chunk(pieces, dim=1)


def _weight_and_bias(part: Any) -> tuple[Any, Any]:
    held = getattr(part, "_parameters", {})  # `Module.__getattr__` is ten times slower.
    return (held["weight"], held["bias"]) if "weight" in held and "bias" in held else (part.weight, part.bias)


def _is_plain(tensor: Any, shape: tuple[int, ...]) -> bool:
    return tensor is None or (type(tensor) in _PLAIN_TENSORS and tensor.is_cpu and tensor.shape == shape)


def _mlp_parts(mlp: Any) -> list[Any] | None:
    children = mlp._modules
    linears, norms = children["lins"]._modules.values(), [*children["norms"]._modules.values()]
    if len(linears) != 2 or not mlp.plain_last or type(norms[0]) is not nn.Identity:
        return None
    (first, last), (hidden_p, last_p) = linears, mlp.dropout if mlp.training else (0, 0)
    return [first, *norms, mlp.act, Dropout(hidden_p) if hidden_p else None, last, Dropout(last_p) if last_p else None]


_CONTAINERS: dict[type, Callable[[Any], Iterable[Any] | None]] = {
    nn.Identity: lambda _: (),
    nn.Dropout: lambda dropout: [Dropout(dropout.p)] if dropout.training and dropout.p else (),
    nn.Sequential: iter,
    pyg.MLP: _mlp_parts,
}
"""The parts that a module stands for, or `None` if it has to be called."""


class _Chain:
    """Collects steps until a part has to be called, or the result is wanted."""

    def __init__(self, x: Tensor, fuses_elementwise: bool) -> None:
        self.x, self.width, self.is_plain, self.fuses_elementwise = x, x.shape[1], True, fuses_elementwise
        self.steps: list[steps.Step] = []

    def add(self, parts: Iterable[Any]) -> None:
        for part in parts:
            kind, step = type(part), None
            if part is None:
                continue
            if isinstance(part, nn.Module) and not is_untouched(part):
                pass
            elif kind is nn.Linear or kind is pyg.Linear or kind is Affine:
                step = self._linear_step(*_weight_and_bias(part))
            elif kind in _CONTAINERS and (children := _CONTAINERS[kind](part)) is not None:
                self.add(children)
                continue
            elif self.fuses_elementwise:
                step = self._elementwise_step(part)
            if step is not None and self.is_plain:
                self.steps.append(step)
                self.width = step.outputs
            else:
                self._call(part)

    def finish(self, residual: Tensor | None, pieces: int) -> tuple[Tensor, ...]:
        return rowwise.run(self.x, self.steps, residual, pieces) if self.steps else _finish(self.x, residual, pieces)

    def _call(self, part: Any) -> None:
        self.x = part(self.finish(None, 1)[0])
        self.steps, self.width, self.is_plain = [], self.x.shape[-1], self.x.dim() == 2 and is_eager_cpu(self.x)

    def _linear_step(self, weight: Any, bias: Any) -> steps.Step | None:
        if type(weight) not in _PLAIN_TENSORS or not _is_plain(weight, (rows := weight.shape[0], self.width)):
            return None
        return steps.Linear(weight, bias) if rows and _is_plain(bias, (rows,)) else None

    def _elementwise_step(self, part: Any) -> steps.Step | None:
        kind, width = type(part), self.width
        if kind is nn.LayerNorm or (kind is pyg.LayerNorm and part.mode == "node"):
            (weight, bias), shape = _weight_and_bias(part), (width,)
            fits = _is_plain(weight, shape) and _is_plain(bias, shape)
            sized = part.normalized_shape == shape if kind is nn.LayerNorm else part.in_channels == width
            return steps.LayerNorm(width, weight, bias, part.eps) if fits and sized else None
        if kind is GELU or kind is nn.GELU:
            return _GELUS[part.approximate](width) if part.approximate in _GELUS else None
        if kind is Dropout:
            keep = part.keep
            if keep is None:
                dropout = kernels.cpu.dropout
                keep = dropout.survivors(dropout.seeds(len(self.x)), dropout.seeds(width), part.p)
            return steps.Drop(width, keep, kernels.dropout_scale(part.p)) if len(keep) == len(self.x) else None
        if kind is nn.ReLU or kind is nn.SiLU:
            return steps.ReLU(width) if kind is nn.ReLU else steps.SiLU(width)
        return next((step(width) for function, step in _FUNCTIONS if part is function), None)
