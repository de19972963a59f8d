"""The gate before a layer's fused branches, and those two branches: attention and the MLP.

A layer's plain `forward` calls every module, and is the definition. Where nobody could tell, each run of a norm,
linears and dropout is one operation instead. A plan holds for one call, so it is never stale, copied or shared.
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
from pointgraph.layers.resolvers import Part
from pointgraph.ops.attention.multihead import Weights
from pointgraph.ops.projection import add_branch, project
from pointgraph.runtime.modes import Modes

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
    norm: Part | None = None
    scale: Part | None = None


class Plan(NamedTuple):
    modes: Modes
    chains: Sequence[Chain]


def plan_for(x: Tensor, *parts: Parts) -> Plan | None:
    """The gate: a chain for each of `parts`, unless someone expects one of their modules to be called."""
    modes = kernels.read_modes(x)
    modules: list[object] = []
    for each in parts:
        modules += each[:7] + each.skipped
    if not modes.may_fuse or not are_stock(modules) or not all(chains := [*map(_read_chain, parts)]):
        return None
    return Plan(modes, chains)  # type: ignore[arg-type]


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
        projected += project(x, chain.linears, plan.modes, pieces=chain.pieces)
    query, key, value = projected
    mixed, weights = attend(query, key, value, context, plan.modes)
    return mlp_branch(mixed, plan.chains[len(inputs)], plan.modes, None, residual, row_scale), weights


def mlp_branch(
    x: Tensor,
    chain: Chain,
    modes: Modes,
    context: Context | None = None,
    residual: Tensor | None = None,
    row_scale: Tensor | None = None,
) -> Tensor:
    """`residual + row_scale * mlp(norm(x))`, where a single linear counts as an MLP too."""
    if chain.norm is not None:
        x = chain.norm(x) if context is None else context.norm(chain.norm, x)
    linears = chain.linears
    if chain.pieces == 2 and linears.out_weight is not None:
        gate, up = project(x, Linears(*linears[:6]), modes, pieces=2)
        x = F.dropout(ACTIVATIONS[linears.activation][0](gate) * up, linears.hidden_dropout_p)
        linears = Linears(linears.out_weight, linears.out_bias, dropout_p=linears.dropout_p)
    if chain.scale is None:
        return project(x, linears, modes, residual, row_scale)[0]
    return add_branch(residual, chain.scale(project(x, linears, modes)[0]), row_scale)


def call(module: Part, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`residual + module(x)`, as one operation if that is a linear or an MLP, with or without a norm before it."""
    if plan := plan_for(x, parts_of(module)):
        return mlp_branch(x, plan.chains[0], plan.modes, None, residual)
    return add_branch(residual, module(x), None)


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


def _read_chain(parts: Parts) -> Chain | None:
    """`None` if a kernel cannot stand in for one of the `parts`. Any norm will do, since it can be called."""
    linear, norm, dropout, scale, activation, hidden_dropout, out_linear, _, pieces = parts
    name = "identity" if out_linear is None else _activation_name(activation)
    if name is None or type(linear) not in _LINEARS or (out_linear is not None and type(out_linear) not in _LINEARS):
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
    parameters: list[Tensor | None] = []
    for module in linear, fused_norm, out_linear:
        held = {} if module is None else module.__dict__["_parameters"]  # `Module.__getattr__` is ten times slower.
        if module is None or ("weight" in held and "bias" in held):
            parameters += held.get("weight"), held.get("bias")
        else:
            parameters += module.weight, getattr(module, "bias", None)  # type: ignore[attr-defined]
    weight, bias, norm_weight, norm_bias, out_weight, out_bias = parameters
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
    return Chain(linears, pieces, norm if fused_norm is None else None, scale)


def _activation_name(activation: object) -> str | None:
    if type(activation) is nn.GELU:
        return {"none": "gelu", "tanh": "tanh gelu"}.get(activation.approximate)
    return _MODULES.get(type(activation)) or next((name for known, name in _FUNCTIONS if activation is known), None)
