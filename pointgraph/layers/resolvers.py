"""Activations, norms and stochastic depth, from the forms that users name them in."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn.resolver import activation_resolver, normalization_resolver
from torch_geometric.resolver import normalize_string

from pointgraph.checks import check_probability, describe
from pointgraph.layers.chain import Dropout, Part
from pointgraph.layers.gelu import GELU
from pointgraph.tokens import Tokens

Spec = str | Callable[..., Any] | None
"""A name that PyG knows, a class, an instance, a function, or `None` for none."""

Options = dict[str, Any] | None


def _build(name: str, spec: Spec, resolver: Callable[..., Any], arguments: tuple[int, ...], options: Options) -> Any:
    options = options or {}
    if spec is None:
        return nn.Identity()
    if isinstance(spec, str):
        try:
            return resolver(spec, *arguments, **options)
        except ValueError as error:
            raise ValueError(f"cannot build `{name}={spec!r}`: {error}") from error
    if isinstance(spec, nn.Module):
        if options:
            raise ValueError(f"`{name}_kwargs` cannot configure an instance; pass its class as `{name}`")
        return copy.deepcopy(spec)
    if not callable(spec):
        raise TypeError(f"`{name}` must be a name, a class, a module, a function or None, got {describe(spec)}")
    if isinstance(spec.func if isinstance(spec, partial) else spec, type):
        return spec(*arguments, **options)
    # `lambda dim: nn.LayerNorm(dim)` and `lambda x: x.tanh()` differ only in what they do when called.
    with contextlib.suppress(TypeError, AttributeError):
        if isinstance(made := spec(*arguments, **options), nn.Module):
            return made
    return partial(spec, **options) if options else spec


def make_activation(act: Spec, options: Options) -> Any:
    """A module or function of its own for one use of `act`."""
    made = _build("act", act, activation_resolver, (), options)
    return GELU(made.approximate) if type(made) is nn.GELU and not isinstance(act, nn.Module) else made


def make_norm(norm: Spec, dim: int, options: Options) -> Any:
    """A module or function of its own for one use of `norm`."""
    if isinstance(norm, str) and normalize_string(norm) in ("layer", "layernorm"):
        options = {"mode": "node", **(options or {})}  # PyG's default would mix all tokens.
    return _build("norm", norm, normalization_resolver, (dim,), options)


def norm_part(norm: Any, tokens: Tokens) -> Part:
    """`norm` as a function of the rows. One that pools over rows is told the clouds, and never sees padding."""
    if norm is None or type(norm) in (nn.LayerNorm, nn.RMSNorm, nn.Identity):
        return norm
    if type(norm) is pyg.LayerNorm and norm.mode == "node":
        return norm
    return partial(_pooled_norm, norm, tokens)


@torch.compiler.disable
def _pooled_norm(norm: Any, tokens: Tokens, x: Tensor) -> Tensor:
    per_cloud = isinstance(norm, nn.Module) and "batch" in inspect.signature(norm.forward).parameters
    rows = tokens.real_rows()
    real = x if rows is None else x.index_select(0, rows)
    if not len(real) and per_cloud:  # PyG's norms cannot count the clouds of nothing.
        return x * 0
    batch = tokens.clouds.batch if rows is None else tokens.clouds.batch[rows]
    out = norm(real, batch=batch) if per_cloud else norm(real)
    return out if rows is None else out.new_zeros(x.shape).index_copy(0, rows, out)


def reset(*parts: Any) -> None:
    """Initialise afresh whatever among `parts` holds parameters."""
    for part in parts:
        if hasattr(part, "reset_parameters"):
            part.reset_parameters()
        elif isinstance(part, nn.Module):
            reset(*part.children())


def drop_clouds(p: float, training: bool, tokens: Tokens) -> Part:
    """Stochastic depth: drop a residual branch for whole clouds."""
    if not training or not p:
        return None
    clouds = tokens.clouds
    if (count := clouds.count_if_known(may_wait=False)) is not None:
        return Dropout(p, torch.rand(count, 1, device=clouds.device).index_select(0, clouds.batch) >= p)
    # Counting the clouds would mean waiting for their ids, so each takes the draw at its first sorted place.
    places = torch.searchsorted(clouds.batch.sort().values, clouds.batch.contiguous())
    return Dropout(p, torch.rand(clouds.num_rows, 1, device=clouds.device).index_select(0, places) >= p)


def make_dropout(name: str, p: float) -> nn.Dropout:
    """Dropout whose error names the caller's argument."""
    return nn.Dropout(check_probability(name, p))
