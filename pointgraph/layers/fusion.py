"""The gate before a layer's fused branches, and those two branches: attention and the MLP.

A layer's plain `forward` calls every module, and is the definition. Where nobody could tell, each run of a norm,
linears and dropout is one operation instead. A layer keeps its plan for as long as nothing in it changes.
"""

from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional as F

from pointgraph import kernels
from pointgraph.kernels.elementwise import ACTIVATIONS
from pointgraph.kernels.operands import Linears
from pointgraph.layers.context import Context
from pointgraph.layers.epilogues import read_epilogue
from pointgraph.layers.norms import apply_norm
from pointgraph.layers.resolvers import Part
from pointgraph.ops.attention.multihead import Weights
from pointgraph.ops.epilogue import has_kernel, run_epilogue
from pointgraph.ops.projection import Kept, add_branch, project
from pointgraph.runtime.modes import Modes
from pointgraph.runtime.snapshots import Snapshot

_LINEARS = nn.Linear, pyg.Linear
_MODULES: dict[object, str] = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Identity: "identity"}
_FUNCTIONS = (F.gelu, "gelu"), (F.relu, "relu"), (F.silu, "silu")


class Parts(NamedTuple):
    """The modules of `scale(dropout(linear(norm(x))))`. With `out_linear`, an MLP stands for the linear."""

    linear: object
    norm: Part | None = None
    dropout: Part | float | None = None
    scale: Part | None = None
    activation: object = None
    hidden_dropout: Part | float | None = None
    out_linear: object = None
    skipped: tuple[object, ...] = ()
    """Other modules that would go uncalled, such as the one that holds these."""
    pieces: int = 1
    """Into how many tensors the first linear's result is split. In an MLP, two are a gate and what it gates."""


class Chain(NamedTuple):
    """`Parts` as the operands of one operation, with the modules that are still called before and after it."""

    linears: Linears
    pieces: int
    kept: Kept | None = None
    norm: Part | None = None
    scale: Part | None = None


class Plan(NamedTuple):
    modes: Modes
    chains: Sequence[Chain]


def plan_for(layer: nn.Module, x: Tensor) -> Plan | None:
    """The gate: a chain for each of the layer's `_fused_parts()`, unless someone expects a module to be called."""
    modes = kernels.read_modes(x)
    if not modes.may_fuse:
        return None
    kept = None if modes.is_watched else layer.__dict__.get("_kept_chains")
    if kept is not None and kept.is_current(layer):
        return kept.value and Plan(modes, kept.value)
    chains = _read_chains(layer._fused_parts())  # type: ignore[operator]
    if not modes.is_watched:
        tensors = [each for chain in chains or () for each in chain.linears if isinstance(each, Tensor)]
        is_lasting = all(type(each) is nn.Parameter and each.layout is torch.strided for each in tensors)
        layer.__dict__["_kept_chains"] = Snapshot(layer, tensors, chains) if is_lasting else None
    return Plan(modes, chains) if chains else None


def attention_branch(
    attend: Callable[[Tensor, Tensor, Tensor, Context, Modes], tuple[Tensor, Weights | None]],
    inputs: Sequence[Tensor],
    plan: Plan,
    context: Context,
    residual: Tensor | None = None,
    row_scale: Tensor | None = None,
) -> tuple[Tensor, Weights | None]:
    """`residual + row_scale * attention(norm(inputs))`. The plan starts with a chain for each input and the output."""
    projected: list[Tensor] = []
    for x, chain in zip(inputs, plan.chains, strict=False):
        side = context.sources if projected and context.sources else context
        x = x if chain.norm is None else side.norm(chain.norm, x)
        projected += project(x, chain.linears, plan.modes, None, None, chain.pieces, chain.kept)
    query, key, value = projected
    mixed, weights = attend(query, key, value, context, plan.modes)
    return mlp_branch(mixed, plan.chains[len(inputs)], plan.modes, None, residual, row_scale), weights


def mlp_branch(
    x: Tensor, chain: Chain, modes: Modes, context: Context | None, residual: Tensor | None, row_scale: Tensor | None
) -> Tensor:
    """`residual + row_scale * mlp(norm(x))`, where a single linear counts as an MLP too."""
    if chain.norm is not None:
        x = chain.norm(x) if context is None else context.norm(chain.norm, x)
    linears, kept = chain.linears, chain.kept
    if chain.pieces == 2 and linears.out_weight is not None:
        gate, up = project(x, Linears(*linears[:6]), modes, pieces=2)
        x = F.dropout(ACTIVATIONS[linears.activation][0](gate) * up, linears.hidden_dropout_p)
        linears, kept = Linears(linears.out_weight, linears.out_bias, dropout_p=linears.dropout_p), None
    if chain.scale is None:
        return project(x, linears, modes, residual, row_scale, 1, kept)[0]
    # The epilogue's kernel adds the bias too, so that one sum gives the gradients of all vectors.
    bias = None
    if has_kernel(modes) and not linears.dropout_p:
        if linears.out_weight is None:
            bias, linears, kept = linears.bias, linears._replace(bias=None), None
        else:
            bias, linears, kept = linears.out_bias, linears._replace(out_bias=None), None
    return finish(project(x, linears, modes, kept=kept)[0], chain.scale, modes, bias, None, residual, row_scale)


def finish(
    x: Tensor,
    module: Part,
    modes: Modes,
    bias: Tensor | None = None,
    activation: Part | None = None,
    residual: Tensor | None = None,
    row_scale: Tensor | None = None,
) -> Tensor:
    """`residual + row_scale * activation(module(x + bias))`, for a norm or layer scale that the gate has seen."""
    name = "identity" if activation is None else _activation_name(activation)
    if name is None or (operands := read_epilogue(module, x, modes)) is None:
        x = apply_norm(module, x if bias is None else x + bias.to(x.dtype))
        return add_branch(residual, x if activation is None else activation(x), row_scale)
    dtype = operands.dtype if residual is None else torch.promote_types(operands.dtype, residual.dtype)
    operands = operands._replace(dtype=dtype, bias=bias, activation=name, row_scale=row_scale, residual=residual)
    return run_epilogue(operands, modes)


def call(module: Part, x: Tensor, residual: Tensor | None = None, norm: Part | None = None) -> Tensor:
    """`residual + norm(module(x))`, fused if `module` is a linear or an MLP, which may start with a norm."""
    if (modes := kernels.read_modes(x)).may_fuse and (chains := _read_chains([parts_of(module, None, norm)])):
        return mlp_branch(x, chains[0], modes, None, residual, None)
    return add_branch(residual, module(x) if norm is None else norm(module(x)), None)


def call_norm(norm: Part, x: Tensor, activation: Part | None = None) -> Tensor:
    """`activation(norm(x))`, fused where a kernel can stand in for both."""
    modes = kernels.read_modes(x)
    is_stock = modes.may_fuse and has_kernel(modes) and are_stock([norm, activation])
    return finish(x, norm, modes._replace(may_fuse=is_stock), None, activation)


def parts_of(module: Part, norm: Part | None = None, scale: Part | None = None) -> Parts:
    """The parts of PyG's `MLP` or of a `Sequential`. Any other module counts as the linear, so it has to be one."""
    if isinstance(module, pyg.MLP) and type(module) is pyg.MLP and module.plain_last and len(module.dropout) == 2:
        (first, second), inner_norm = module.lins._modules.values(), module.norms._modules["0"]
        hidden_p, p = map(float, module.dropout) if module.training else (0.0, 0.0)
        if type(inner_norm) is nn.Identity:
            return Parts(first, norm, p, scale, module.act, hidden_p, second, (module, inner_norm))
    if type(module) is nn.Sequential and norm is None and 2 <= len(steps := list(module)) <= 4:
        norm = None if len(steps) == 3 else steps.pop(0)
        first, activation, second = steps if len(steps) == 3 else (steps[0], None, None)
        return Parts(first, norm, None, scale, activation, None, second, (module,))
    return Parts(module, norm, None, scale)


def are_stock(parts: Iterable[object]) -> bool:
    """Whether no module among `parts` has a hook, is compiled, or has another `forward` than its class was given."""
    kinds = []
    for part in parts:
        if isinstance(part, nn.Module):
            own = part.__dict__
            if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"]:
                return False
            if own["_backward_pre_hooks"] or "forward" in own or own.get("_compiled_call_impl") is not None:
                return False
            kinds.append(type(part))
    return _have_own_forwards(*kinds)


@torch.compiler.assume_constant_result
def _have_own_forwards(*kinds: type[nn.Module]) -> bool:
    for kind in kinds:
        if type(forward := kind.forward) is not FunctionType or forward.__globals__["__name__"] != kind.__module__:
            return False
    return True


def _read_chains(parts: Sequence[Parts]) -> list[Chain] | None:
    if not are_stock([module for each in parts for module in each[:7] + each.skipped]):
        return None
    chains = [chain for chain in map(_read_chain, parts) if chain is not None]
    return chains if parts and len(chains) == len(parts) else None


def _read_chain(parts: Parts) -> Chain | None:
    """`None` if a kernel cannot stand in for one of the `parts`. Any norm will do, since it can be called."""
    linear, norm, dropout, scale, activation, hidden_dropout, out_linear, _, pieces = parts
    name = "identity" if out_linear is None else _activation_name(activation)
    if (
        name is None
        or type(linear) not in (*_LINEARS, Linears)
        or (out_linear is not None and type(out_linear) not in _LINEARS)
    ):
        return None

    rates = []
    for each in hidden_dropout, dropout:
        if type(each) is nn.Dropout:
            each = float(each.p) if each.training else 0.0
        elif each is not None and type(each) not in (float, nn.Identity):
            return None
        rates.append(each if type(each) is float else 0.0)

    kind = type(norm)
    is_layer_norm = kind is nn.LayerNorm or (kind is pyg.LayerNorm and norm.mode == "node")  # type: ignore[union-attr]
    fused_norm = norm if is_layer_norm or kind is nn.RMSNorm else None
    weight, norm_weight, out_weight = [getattr(each, "weight", None) for each in (linear, fused_norm, out_linear)]
    bias, norm_bias, out_bias = [getattr(each, "bias", None) for each in (linear, fused_norm, out_linear)]
    assert weight is not None

    eps = None
    if fused_norm is not None:
        shape = (fused_norm.in_channels,) if kind is pyg.LayerNorm else fused_norm.normalized_shape  # type: ignore[attr-defined]
        if shape != weight.shape[1:]:
            return None
        eps = fused_norm.eps  # type: ignore[attr-defined]
        eps = torch.finfo(torch.promote_types(weight.dtype, torch.float32)).eps if eps is None else float(eps)
    normed = weight, bias, norm_weight, norm_bias, eps, kind is not nn.RMSNorm
    linears = Linears(*normed, name, rates[0], out_weight, out_bias, rates[1])
    return Chain(linears, pieces, {}, norm if fused_norm is None else None, scale)


def _activation_name(activation: object) -> str | None:
    if type(activation) is nn.GELU:
        return {"none": "gelu", "tanh": "tanh gelu"}.get(activation.approximate)
    return _MODULES.get(type(activation)) or next((name for known, name in _FUNCTIONS if activation is known), None)
