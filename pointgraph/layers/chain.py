"""Apply a layer's per-token modules in turn.

On the CPU, runs of ordinary modules are fused by `rowwise`. Anything else (a subclass, a module with hooks, an
adapter) is called as it is, on all rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from pointgraph.functional import rowwise, steps
from pointgraph.layers.gelu import GELU
from pointgraph.modes import is_eager_cpu

Part = Callable[[Tensor], Tensor] | None
_MIN_WORK = 2**22  # Rows x channels squared, below which fusing costs more than it saves.
_PLAIN_TENSORS = (Tensor, nn.Parameter, type(None))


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
        return F.dropout(x, self.p) if self.keep is None else x * self.keep * (1 / (1 - self.p) if self.p < 1 else 0)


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


def _expand(part: Any) -> list[Any]:
    """The operations that `part` stands for: none if it does nothing, an `Affine` for a linear module."""
    kind = type(part)
    if part is None or not isinstance(part, nn.Module) or not is_untouched(part):
        return [] if part is None else [part]
    if kind in (nn.Linear, pyg.Linear):
        return [Affine(part.weight, part.bias)]  # type: ignore[arg-type]
    if kind is nn.Dropout:
        return [Dropout(part.p)] if part.training and part.p else []  # type: ignore[arg-type]
    if kind is nn.Sequential:
        return [operation for child in part._modules.values() for operation in _expand(child)]
    if kind is pyg.MLP:
        return _expand_mlp(part)
    return [] if kind is nn.Identity else [part]


def _expand_mlp(mlp: Any) -> list[Any]:
    if len(mlp.lins) != 2 or not mlp.plain_last or _expand(mlp.norms[0]):
        return [mlp]
    hidden, last = ([Dropout(p)] if p and mlp.training else [] for p in mlp.dropout)
    return [*_expand(mlp.lins[0]), *_expand(mlp.act), *hidden, *_expand(mlp.lins[1]), *last]


def _as_step(part: Any, rows: int, width: int) -> steps.Step | None:
    kind = type(part)
    if kind is Affine:
        fits = type(part.weight) in _PLAIN_TENSORS and part.weight.is_cpu and part.weight.shape[1] == width
        return steps.Linear(part.weight, part.bias) if fits else None
    if kind is Dropout:
        keep = part.keep
        if keep is None:
            keep = torch.empty(rows, width, dtype=torch.bool, device="cpu").bernoulli_(1 - part.p)
        return steps.Drop(keep, part.p)
    if isinstance(part, nn.Module) and not is_untouched(part):
        return None
    if kind is nn.LayerNorm or (kind is pyg.LayerNorm and part.mode == "node"):
        return steps.LayerNorm(part.weight, part.bias, part.eps) if type(part.weight) in _PLAIN_TENSORS else None
    if kind in (nn.GELU, GELU) or part is F.gelu:
        return steps.GELU(getattr(part, "approximate", "none"))
    if kind is nn.ReLU or part is F.relu:
        return steps.ReLU()
    return steps.SiLU() if kind is nn.SiLU or part is F.silu else None


def apply_chain(x: Tensor, *parts: Part, residual: Tensor | None = None, pieces: int = 1) -> tuple[Tensor, ...]:
    """`residual + parts(x)` for `(N, C)` rows, its columns split into `pieces` tensors."""
    operations: list[Any] = [part for part in parts if part is not None]
    if is_eager_cpu(x) and x.numel() * x.shape[1] >= _MIN_WORK and not is_in_torch_dispatch_mode():
        return _apply_fused(x, [operation for part in operations for operation in _expand(part)], residual, pieces)
    for operation in operations:
        x = operation(x)
    return _finish(x, residual, pieces)


def _finish(x: Tensor, residual: Tensor | None, pieces: int) -> tuple[Tensor, ...]:
    x = x if residual is None else residual + x
    return (x,) if pieces == 1 else x.chunk(pieces, dim=1)


def _apply_fused(x: Tensor, operations: list[Any], residual: Tensor | None, pieces: int) -> tuple[Tensor, ...]:
    count, width = x.shape
    widest = max([width, *(part.weight.shape[0] for part in operations if type(part) is Affine)])
    run: list[steps.Step] = []
    for operation in operations:
        # Few rows are in the cache anyway, so recomputing would gain nothing: only their products are taken over.
        step = _as_step(operation, count, width) if count > rowwise.MIN_ROWS or type(operation) is Affine else None
        if step is not None:
            run.append(step)
            width = operation.weight.shape[0] if type(operation) is Affine else width
            continue
        x = operation(rowwise.run(x, run, None, 1, widest)[0] if run else x)
        run, width = [], x.shape[1]
    return rowwise.run(x, run, residual, pieces, widest) if run else _finish(x, residual, pieces)
