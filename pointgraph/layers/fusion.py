"""The gate before a layer's fused branches, and those two branches: attention and the MLP.

A layer's plain `forward` calls every module, and is the definition. Where nobody could tell, each run of a norm,
linears and dropout is one operation instead. A plan holds for one call, so it is never stale, copied or shared.
"""

from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import NamedTuple, Protocol

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional as F

from pointgraph import kernels
from pointgraph.inputs.tokens import Tokens
from pointgraph.kernels.elementwise import ACTIVATIONS
from pointgraph.kernels.operands import Linears
from pointgraph.layers.context import Context
from pointgraph.layers.norms import apply_norm
from pointgraph.layers.parts import GatedMLP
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
    container: object = None
    """The module that holds the others."""
    inner_norm: object = None
    """The identity between the linears of PyG's `MLP`."""


class Chain(NamedTuple):
    """`Parts` as the operands of one operation, with the modules that are still called before and after it."""

    linears: Linears
    norm: Part | None = None
    scale: Part | None = None
    is_gated: bool = False


class Plan(NamedTuple):
    modes: Modes
    chains: list[Chain]


class Attends(Protocol):
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, modes: Modes, need_weights: bool
    ) -> tuple[Tensor, Weights | None]: ...


def plan_for(x: Tensor, *parts: Parts, skipped: Sequence[object] = ()) -> Plan | None:
    """The gate: a chain for each of `parts`, unless someone expects one of them, or of `skipped`, to be called."""
    modes = kernels.read_modes(x)
    if not modes.may_fuse or not are_stock(sum(parts, tuple(skipped))):
        return None
    chains = []
    for each in parts:
        if (chain := _read_chain(each)) is None:
            return None
        chains.append(chain)
    return Plan(modes, chains)


def attention_branch(
    attention: Attends,
    inputs: Iterable[tuple[Tensor, Tokens | None, Chain, int]],
    output: Chain,
    context: Context,
    modes: Modes,
    need_weights: bool,
    residual: Tensor | None = None,
    row_scale: Tensor | None = None,
) -> tuple[Tensor, Weights | None]:
    """`residual + row_scale * attention(...)`. Each input's chain makes the stated number of query, key and value."""
    projected: list[Tensor] = []
    for x, tokens, chain, pieces in inputs:
        x = x if chain.norm is None else apply_norm(chain.norm, x, tokens)
        projected += project(x, chain.linears, modes, pieces=pieces)
    query, key, value = projected
    mixed, weights = attention.attend(query, key, value, context, modes, need_weights)
    if output.scale is None:
        return project(mixed, output.linears, modes, residual, row_scale)[0], weights
    return add_branch(residual, output.scale(project(mixed, output.linears, modes)[0]), row_scale), weights


def mlp_branch(
    x: Tensor,
    tokens: Tokens | None,
    chain: Chain,
    modes: Modes,
    residual: Tensor | None = None,
    row_scale: Tensor | None = None,
) -> Tensor:
    """`residual + row_scale * mlp(norm(x))`."""
    x, linears = x if chain.norm is None else apply_norm(chain.norm, x, tokens), chain.linears
    if chain.is_gated and linears.out_weight is not None:
        gate, up = project(x, Linears(*linears[:6]), modes, pieces=2)
        x = F.dropout(ACTIVATIONS[linears.activation][0](gate) * up, linears.hidden_dropout_p)
        linears = Linears(linears.out_weight, linears.out_bias, dropout_p=linears.dropout_p)
    if chain.scale is None:
        return project(x, linears, modes, residual, row_scale)[0]
    return add_branch(residual, chain.scale(project(x, linears, modes)[0]), row_scale)


def call(module: Part, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`residual + module(x)`, as one operation if that is a linear or an MLP, with or without a norm before it."""
    if plan := plan_for(x, parts_of(module)):
        return mlp_branch(x, None, plan.chains[0], plan.modes, residual)
    return add_branch(residual, module(x), None)


def parts_of(module: object, norm: Part | None = None, scale: Part | None = None) -> Parts:
    """The parts of an MLP or a `Sequential`. Any other module counts as the linear, and so has to be one to fuse."""
    if type(module) is pyg.MLP and module.plain_last and len(linears := module._modules["lins"]._modules) == 2:
        hidden_p, p = module.dropout if module.training else (0, 0)
        if type(inner_norm := module._modules["norms"]._modules["0"]) is nn.Identity:
            first, second = linears.values()
            return Parts(first, norm, float(p), scale, module.act, float(hidden_p), second, module, inner_norm)
    if type(module) is GatedMLP:
        return Parts(module.fc1, norm, module.drop, scale, module.act, module.drop, module.fc2, module)
    if type(module) is nn.Sequential and norm is None and 2 <= len(steps := list(module)) <= 4:
        norm = None if len(steps) == 3 else steps.pop(0)
        first, activation, second = steps if len(steps) == 3 else (steps[0], None, None)
        return Parts(first, norm, None, scale, activation, None, second, module)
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
    linear, norm, dropout, scale, activation, hidden_dropout, out_linear, container, _ = parts
    name = "identity" if out_linear is None else _activation_name(activation)
    if name is None or type(linear) not in _LINEARS or (out_linear is not None and type(out_linear) not in _LINEARS):
        return None

    rates = []
    for each in hidden_dropout, dropout:
        if type(each) is nn.Dropout:
            rates.append(float(each.p) if each.training else 0.0)
        elif each is None or type(each) in (float, nn.Identity):
            rates.append(each if type(each) is float else 0.0)
        else:
            return None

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
    return Chain(linears, norm if fused_norm is None else None, scale, type(container) is GatedMLP)


def _activation_name(activation: object) -> str | None:
    if type(activation) is nn.GELU:
        return {"none": "gelu", "tanh": "tanh gelu"}.get(activation.approximate)
    return _MODULES.get(type(activation)) or next((name for known, name in _FUNCTIONS if activation is known), None)
