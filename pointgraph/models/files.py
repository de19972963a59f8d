"""Reading a checkpoint file without running any of it."""

import os
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, serialization

from pointgraph.runtime.checks import describe

Source = str | os.PathLike[str] | Mapping[str, object]

_WRAPPER = re.compile(r"(module|_orig_mod|model|student|teacher|backbone)\.")

# Beside its weights, a training checkpoint pickles its best score and its schedule, which may hold the optimizer.
_TRAINING_STATE = (
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
    "builtins.getattr",
    "builtins.dict",
    "torch.optim.adam.Adam",
    "torch.optim.adamw.AdamW",
    "torch.optim.sgd.SGD",
    "torch.optim.lr_scheduler.OneCycleLR",
    "pointcept.utils.scheduler.OneCycleLR",
)


class _Skipped:
    """Stands in for such an object, so that `weights_only` need not be lifted."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _plain_dict(*_: object) -> dict[object, object]:
    return {}


@contextmanager
def _skipping_training_state() -> Iterator[None]:
    """Allow the stand-ins, and meanwhile not the real classes, which other code may have allowed under those names."""
    stand_ins = {**dict.fromkeys(_TRAINING_STATE, _Skipped), "collections.defaultdict": _plain_dict}
    allowed = serialization.get_safe_globals()
    named = [each if isinstance(each, tuple) else (each, f"{each.__module__}.{each.__qualname__}") for each in allowed]
    by_name = {name: value for value, name in named} | stand_ins
    serialization.clear_safe_globals()
    try:
        serialization.add_safe_globals([(value, name) for name, value in by_name.items()])
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(allowed)


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file, whichever error its damage surfaces as."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"{path} is damaged, or holds objects that could run code. {error}") from error
    except Exception as error:
        raise ValueError(f"{path} is truncated or damaged ({type(error).__name__}: {error})") from error


def spellings(key: str) -> list[str]:
    """`key`, then what is left of it without each wrapper's prefix in turn."""
    return [key, *spellings(key[wrapper.end() :])] if (wrapper := _WRAPPER.match(key)) else [key]


def without(tensors: Mapping[str, Tensor], ignore: str | Sequence[str]) -> dict[str, Tensor]:
    """The `tensors` whose keys start with nothing in `ignore`, with or without their wrappers' prefixes."""
    ignored: set[str] = set()
    for prefix in [ignore] if isinstance(ignore, str) else ignore:
        found = {key for key in tensors if any(name.startswith(prefix) for name in spellings(key))}
        if not found:
            modules = sorted({spellings(key)[-1].partition(".")[0] for key in tensors})
            raise ValueError(f"`ignore` has {prefix!r}, but no key starts so; the checkpoint's modules are {modules}")
        ignored |= found
    return {key: tensor for key, tensor in tensors.items() if key not in ignored}


def read_source(source: Source, prefers_ema: bool = False) -> tuple[dict[str, Tensor], dict[str, object]]:
    """A checkpoint's weights, and its config if it has one. A training run may also hold its weights' EMA."""
    content: object = source
    if isinstance(source, (str, os.PathLike)):
        with reading(source), _skipping_training_state():
            content = torch.load(source, map_location="cpu", weights_only=True)
    config: object = {}
    if isinstance(content, Mapping) and "state_dict" in content:
        has_ema = prefers_ema and content.get("ema_state_dict") is not None
        content, config = content["ema_state_dict" if has_ema else "state_dict"], content.get("config", {})
    if not isinstance(content, Mapping) or not isinstance(config, Mapping):
        got = describe(config if isinstance(content, Mapping) else content)
        raise TypeError(f"a checkpoint must be a state dict, or a dict of 'state_dict' and 'config', got {got}")
    for key, value in content.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise TypeError(f"the checkpoint's {key!r} must be a named tensor, got {describe(value)}")
    return dict(content), dict(config)
