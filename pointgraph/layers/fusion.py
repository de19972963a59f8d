"""Running a layer's modules as one operation, when nobody could tell. Anything else is called."""

from collections.abc import Callable
from types import FunctionType
from typing import TypeGuard, TypeVar

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as all_modules

from pointgraph.ops import projection
from pointgraph.ops.attention.multihead import EdgeTerms
from pointgraph.ops.projection import NO_NORM, NO_RESIDUAL, Affine, Norm, Residual
from pointgraph.runtime import settings
from pointgraph.runtime.modes import has_mode, is_traced

Part = Callable[[Tensor], Tensor]
Kind = TypeVar("Kind", bound=nn.Module)
_ACTIVATIONS: dict[object, str] = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Identity: "identity", nn.GELU: "gelu"}
_FUNCTIONS = (F.gelu, "gelu"), (F.relu, "relu"), (F.silu, "silu")


@torch.compiler.assume_constant_result
def _has_own_forward(kind: type[nn.Module]) -> bool:
    return type(forward := kind.forward) is FunctionType and forward.__globals__["__name__"] == kind.__module__


def is_unchanged(module: object, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether `module` is exactly a `kind`, with that class's `forward`, no hook of its own, and not compiled."""
    if type(module) is not kind:
        return False
    own = module.__dict__
    has_hook = (
        own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    )
    return not has_hook and "forward" not in own and own.get("_compiled_call_impl") is None and _has_own_forward(kind)


def _has_global_hook() -> bool:
    return bool(
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def is_stock(module: object, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether nobody would notice if the work of `module` were done without calling it."""
    return is_unchanged(module, kind) and not _has_global_hook()


def is_ordinary_call() -> bool:
    """Whether nothing watches each module or each of torch's functions."""
    if not settings.current().fusion or has_mode() or _has_global_hook():
        return False
    return F.linear is torch._C._nn.linear


def project(
    x: Tensor,
    linear: Part | Affine,
    *,
    norm: Part | None = None,
    dropout: Part | None = None,
    residual: Residual = NO_RESIDUAL,
    pieces: int = 1,
) -> list[Tensor]:
    """`residual.add(dropout(linear(norm(x))))`, its columns split into `pieces` tensors."""
    if is_ordinary_call() and (affine := _affine(linear)) and (p := _rate(dropout)) is not None:
        x, fused_norm = _take_norm(x, norm)
        return projection.linear(
            x, affine, norm=fused_norm, residual=residual._replace(dropout_p=p) if p else residual, pieces=pieces
        )
    x = x if norm is None else norm(x)
    x = F.linear(x, *linear) if isinstance(linear, Affine) else linear(x)
    x = residual.add(x if dropout is None else dropout(x))
    return [x] if pieces == 1 else list(x.chunk(pieces, dim=1))


def feed_forward(
    x: Tensor, mlp: Part | tuple[Part | None, ...], *, norm: Part | None = None, residual: Residual = NO_RESIDUAL
) -> Tensor:
    """`residual.add(mlp(norm(x)))`. A tuple stands for a linear, an activation, dropout, a linear and dropout."""
    if is_ordinary_call() and (parts := mlp if isinstance(mlp, tuple) else _mlp_parts(mlp)):
        first, activation, second = _affine(parts[0]), _activation(parts[1]), _affine(parts[3])
        hidden_p, p = _rate(parts[2]), _rate(parts[4])
        if first and activation and second and hidden_p is not None and p is not None:
            x, fused_norm = _take_norm(x, norm)
            residual = residual._replace(dropout_p=p) if p else residual
            return projection.mlp(x, first, activation, hidden_p, second, norm=fused_norm, residual=residual)
    for part in norm, *(mlp if isinstance(mlp, tuple) else [mlp]):
        x = x if part is None else part(x)
    return residual.add(x)


def run_sequence(x: Tensor, modules: nn.Module) -> Tensor:
    """`modules(x)`, where that is normally a `Sequential` of a norm and then a linear or an MLP."""
    parts = list(modules) if is_stock(modules, nn.Sequential) else []
    if len(parts) == 2:
        return project(x, parts[1], norm=parts[0])[0]
    return feed_forward(x, (*parts[1:3], None, parts[3], None), norm=parts[0]) if len(parts) == 4 else modules(x)


def run_network(x: Tensor, network: Part) -> Tensor:
    """`network(x)`, where that is often PyG's `MLP`, or a `Sequential` of a linear, an activation and a linear."""
    parts = list(network) if is_stock(network, nn.Sequential) else []
    return feed_forward(x, (parts[0], parts[1], None, parts[2], None) if len(parts) == 3 else network)


def edge_terms(linear: nn.Module, features: Tensor) -> EdgeTerms:
    """`linear(features)`, to be added to keys and values."""
    may_skip = is_ordinary_call() or (is_traced() and not _has_global_hook())  # A tracer's own modes change nothing.
    if may_skip and (affine := _affine(linear)) and (is_traced() or type(affine.weight) in (Tensor, nn.Parameter)):
        weight, bias = affine
        if bias is not None:
            features, weight = F.pad(features, (0, 1), value=1.0), torch.cat([weight, bias[:, None]], dim=1)
        return EdgeTerms(features, weight, weight)
    mapped = linear(features).to(features.dtype)
    identity = torch.eye(mapped.shape[1], dtype=mapped.dtype, device=mapped.device)
    return EdgeTerms(mapped, identity, identity)


def weights_dropout(dropout: nn.Module) -> float | Part:
    """The rate of attention dropout, or else the module to call on the weights. A global hook does not get them."""
    p = _rate(dropout)
    return dropout if p is None else p


def _parameters(module: nn.Module) -> tuple[Tensor, Tensor | None]:
    held = module._parameters  # `Module.__getattr__` is ten times slower.
    return (held["weight"], held["bias"]) if "weight" in held and "bias" in held else (module.weight, module.bias)  # type: ignore[return-value]


def _affine(linear: object) -> Affine | None:
    if is_unchanged(linear, nn.Linear) or is_unchanged(linear, pyg.Linear):
        return Affine(*_parameters(linear))
    return linear if isinstance(linear, Affine) else None


def _take_norm(x: Tensor, norm: Part | None) -> tuple[Tensor, Norm]:
    """`x` and the norm as an operand; or, if it has to be called, its result and no norm."""
    if norm is None:
        return x, NO_NORM
    if is_unchanged(norm, nn.LayerNorm) and norm.normalized_shape == x.shape[1:]:
        return x, Norm(*_parameters(norm), float(norm.eps))
    if is_unchanged(norm, pyg.LayerNorm) and norm.mode == "node" and norm.in_channels == x.shape[1]:
        return x, Norm(*_parameters(norm), float(norm.eps))
    if is_unchanged(norm, nn.RMSNorm) and norm.normalized_shape == x.shape[1:]:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if norm.eps is None else float(norm.eps)
        return x, Norm(norm.weight, None, eps, centres=False)
    return norm(x), NO_NORM


def _rate(dropout: object) -> float | None:
    if dropout is None or isinstance(dropout, float):
        return dropout or 0.0
    if is_unchanged(dropout, nn.Dropout):
        return float(dropout.p) if dropout.training else 0.0
    return 0.0 if is_unchanged(dropout, nn.Identity) else None


def _activation(act: object) -> str | None:
    if (name := _ACTIVATIONS.get(type(act))) and isinstance(act, nn.Module) and is_unchanged(act, type(act)):
        return {"none": name, "tanh": "tanh gelu"}.get(act.approximate) if isinstance(act, nn.GELU) else name
    return next((name for function, name in _FUNCTIONS if act is function), None)


def _mlp_parts(mlp: object) -> tuple[object, ...] | None:
    if not is_unchanged(mlp, pyg.MLP):
        return None
    linears, norms = [*mlp.lins._modules.values()], mlp.norms._modules
    if len(linears) != 2 or not mlp.plain_last or not is_unchanged(norms["0"], nn.Identity):
        return None
    hidden_p, p = mlp.dropout if mlp.training else (0, 0)
    return linears[0], mlp.act, float(hidden_p), linears[1], float(p)
