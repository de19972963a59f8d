"""Building a model around stored weights, with fresh ones for the parts that the caller changes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)
Arguments = Mapping[str, object]
Parts = Mapping[str, tuple[str, ...]]
"""For a constructor argument, the module that it shapes, then those that mean nothing once that one is new."""

logger = logging.getLogger("pointgraph")


def some(keys: Sequence[str]) -> str:
    """The first few `keys`, for a message."""
    return ", ".join(map(repr, keys[:4])) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")


def build_with_weights(
    kind: type[Model],
    arguments: Arguments,
    changes: Arguments,
    weights: Mapping[str, Tensor],
    stored_name: Callable[[str], str] = str,
    dtype: torch.dtype | None = None,
) -> Model:
    """`kind(**arguments | changes)` in eval mode, holding `weights`.

    The modules in `kind.changeable_parts` that `changes` add or reshape keep what the constructor gave them, and are
    logged. Every other weight must fit.

    Args:
        kind: The model's class.
        arguments: The constructor's arguments that the weights were made with.
        changes: The caller's.
        weights: A state dict, under the model's own names.
        stored_name: What the checkpoint calls one of those names, for error messages.
        dtype: Of the model's floating-point weights, if not torch's default.
    """
    parts: Parts = getattr(kind, "changeable_parts", {})
    changed = [name for name in parts if name in changes and _differ(changes[name], arguments.get(name))]
    device = torch.get_default_device()
    accelerators = [] if device.type == "cpu" else [device]
    # Weights that are all overwritten should not move the caller's random state.
    with torch.random.fork_rng(accelerators, enabled=not changed, device_type=device.type):
        model = kind(**{**arguments, **changes})
    wanted = (model if dtype is None else model.to(dtype)).state_dict()

    fresh: dict[str, str] = {}
    for name in changed:
        if _shapes(weights, parts[name][0]) != _shapes(wanted, parts[name][0]):
            fresh = dict.fromkeys(parts[name], name) | fresh
    prefixes = tuple(f"{part}." for part in fresh)
    kept = {key: weight for key, weight in weights.items() if not key.startswith(prefixes)}
    drawn = {key: weight for key, weight in wanted.items() if key.startswith(prefixes)}
    check_fit(kept | drawn, wanted, stored_name)
    model.load_state_dict(kept | drawn)
    for part, name in fresh.items():
        if _shapes(wanted, part):
            logger.warning("pointgraph: `%s` starts afresh, because of `%s=%r`", part, name, changes[name])
    return model.eval()


def check_fit(weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], stored_name: Callable[[str], str]) -> None:
    """Refuse `weights` unless they have exactly the keys and shapes of the state dict `wanted`."""
    if extra := [stored_name(key) for key in weights if key not in wanted]:
        raise ValueError(f"the checkpoint has keys that this model has no place for: {some(extra)}")
    if missing := [stored_name(key) for key in wanted if key not in weights]:
        raise ValueError(f"the checkpoint lacks {some(missing)}")
    for key, weight in weights.items():
        if not nn.parameter.is_lazy(wanted[key]) and weight.shape != wanted[key].shape:
            raise ValueError(
                f"the checkpoint's {stored_name(key)!r} must have shape {tuple(wanted[key].shape)}, "
                f"got {tuple(weight.shape)}"
            )


def _differ(first: object, second: object) -> bool:
    if isinstance(first, Sequence) and isinstance(second, Sequence):
        return list(first) != list(second)
    return first != second


def _shapes(weights: Mapping[str, Tensor], part: str) -> dict[str, torch.Size]:
    return {key: weight.shape for key, weight in weights.items() if key.startswith(f"{part}.")}
