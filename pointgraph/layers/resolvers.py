"""Building activations, norms and dropout from the forms that users name them in, and initialising them afresh."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.utils import parametrize
from torch_geometric.nn import norm as pyg_norms
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.resolver import normalize_string

from pointgraph.runtime.checks import describe

Part = Callable[[Tensor], Tensor]
Kind = TypeVar("Kind", bound=nn.Module)
Spec = str | Callable[..., object] | None
"""A name that PyG knows, a class, an instance, a function, or `None` for none."""

Options = Mapping[str, object] | None
_NORMS = {normalize_string(name).replace("norm", ""): getattr(pyg_norms, name) for name in pyg_norms.__all__}
_CHANNEL_NAMES = "in_channels", "num_channels", "num_features", "normalized_shape"


def _build(name: str, spec: Callable[..., object] | None, arguments: tuple[int, ...], options: Options) -> Part:
    options = options or {}
    if spec is None:
        return nn.Identity()
    if isinstance(spec, nn.Module):
        if options:
            raise ValueError(f"`{name}_kwargs` cannot configure an instance; pass its class as `{name}`")
        return copy.deepcopy(spec)
    if not callable(spec):
        raise TypeError(f"`{name}` must be a name, a class, a module, a function or None, got {describe(spec)}")
    if isinstance(kind := spec.func if isinstance(spec, partial) else spec, type):
        if arguments and kind.__module__.startswith(("torch.nn.", "torch_geometric.")):
            # Not all of these take the channels first, or at all.
            names = [name for name in inspect.signature(spec).parameters if name in _CHANNEL_NAMES]
            return cast(Part, spec(**dict.fromkeys(names, arguments[0]), **options))
        return cast(Part, spec(*arguments, **options))
    # `lambda dim: nn.LayerNorm(dim)` and `lambda x: x.tanh()` differ only in what they do when called.
    with contextlib.suppress(TypeError, AttributeError):
        if isinstance(made := spec(*arguments, **options), nn.Module):
            return made
    return cast(Part, partial(spec, **options) if options else spec)


def make_activation(act: Spec, options: Options) -> Part:
    """A module or function of its own for one use of `act`."""
    if not isinstance(act, str):
        return _build("act", act, (), options)
    try:
        return activation_resolver(act, **options or {})
    except ValueError as error:
        raise ValueError(f"cannot build `act={act!r}`: {error}") from error


def make_norm(norm: Spec, dim: int, options: Options) -> Part:
    """A module or function of its own for one use of `norm`."""
    if not isinstance(norm, str):
        return _build("norm", norm, (dim,), options)
    if (name := normalize_string(norm).replace("norm", "")) not in _NORMS:
        raise ValueError(f"cannot build `norm={norm!r}`: PyG knows {', '.join(pyg_norms.__all__)}")
    defaults = {"mode": "node"} if name == "layer" else {}  # PyG's default would mix all tokens.
    return _build("norm", _NORMS[name], (dim,), {**defaults, **(options or {})})


@torch.no_grad()
def reset(*parts: object) -> None:
    """Initialise afresh whatever among `parts` holds parameters."""
    with parametrize.cached():  # A parametrized weight then keeps what is drawn into it.
        for part in parts:
            # An inherited method, such as `MessagePassing`'s, does not know the modules that a subclass adds.
            if isinstance(part, nn.Module) and "reset_parameters" not in vars(type(part)):
                reset(*part.children())
            if method := getattr(part, "reset_parameters", None) or getattr(part, "_reset_parameters", None):
                method()
            for module in part.modules() if isinstance(part, nn.Module) else ():
                _store_derived_weights(module)


def _store_derived_weights(module: nn.Module) -> None:
    """Write weights that were just drawn back into the parameters that they are derived from."""
    for name, steps in getattr(module, "parametrizations", {}).items():
        drawn = getattr(module, name).clone()
        if all(hasattr(step, "right_inverse") for step in steps):
            setattr(module, name, drawn)
        elif steps.is_tensor and steps.original.shape == drawn.shape:
            steps.original.copy_(drawn)
    for name, drawn in vars(module).items():  # Pruning and the hook-based norms keep the weight as a plain attribute.
        for source in f"{name}_orig", f"{name}_v":
            if isinstance(drawn, Tensor) and (parameter := module._parameters.get(source)) is not None:
                parameter.copy_(drawn)


def behind_wrappers(module: nn.Module) -> nn.Module:
    """The module whose `forward` names the arguments: a wrapper with one child passes on whatever it is given."""
    children, parameters = list(module.children()), inspect.signature(module.forward).parameters.values()
    passes_on = isinstance(module, OptimizedModule) or all(
        each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters
    )
    return behind_wrappers(children[0]) if passes_on and len(children) == 1 else module


def inner_module(module: object, kind: type[Kind]) -> Kind | None:
    """`module` if it is a `kind`, or else the first that it wraps."""
    if isinstance(module, kind):
        return module
    modules = module.modules() if isinstance(module, nn.Module) else ()
    return next((each for each in modules if isinstance(each, kind)), None)
