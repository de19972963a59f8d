"""Argument checks shared by the whole package."""

import math
import warnings
from numbers import Integral, Real

import psutil
import torch
from torch import Tensor

from pointgraph.runtime.modes import has_values, is_exporting, is_traced

MAX_INDEX = 2**31 - 1
"""Most points, and most edges, in one call: the kernels index with 32 bits."""

INDEX_DTYPES = (torch.int64, torch.int32)
_warned: set[str] = set()


def warn_once(topic: str, consequence: str, cause: Exception) -> None:
    """Say, once in a process, that something around the library is unusable."""
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"pointgraph: {consequence}. {type(cause).__name__}: {cause}", RuntimeWarning, stacklevel=2)


def describe(value: object) -> str:
    """Name what came, for an error message."""
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else type(value).__name__


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value`, which must be an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, (Integral, torch.SymInt)):
        raise TypeError(f"`{name}` must be an integer, got {describe(value)}")
    if value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, got {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def head_size(name: str, dim: int, num_heads: int) -> int:
    """Channels in each head."""
    if check_count(name, dim) % check_count("num_heads", num_heads):
        raise ValueError(f"`{name}` must be divisible by `num_heads`, got {dim} and {num_heads}")
    return dim // num_heads


def check_length(name: str, value: object) -> float:
    """Return `value`, which must be a positive, finite number."""
    if not isinstance(value, Real):
        raise TypeError(f"`{name}` must be a number, got {describe(value)}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, got {value}")
    return float(value)


def check_probability(name: str, value: object) -> float:
    """Return `value`, which must lie between 0 and 1."""
    if not isinstance(value, (float, Real)):
        raise TypeError(f"`{name}` must be a number, got {describe(value)}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be between 0 and 1, got {value}")
    return float(value)


def check_scale(name: str, scale: object) -> float:
    """Return `scale`, which must be a finite number."""
    if not isinstance(scale, (float, Real)):
        raise TypeError(f"`{name}` must be a number or None, got {describe(scale)}")
    if not -math.inf < float(scale) < math.inf:
        raise ValueError(f"`{name}` must be finite, got {scale}")
    return float(scale)


def check_float_tensor(name: str, value: object) -> Tensor:
    """Return `value`, which must be a strided floating-point tensor."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(f"`{name}` must be a floating-point tensor, got {describe(value)}")
    if value.layout != torch.strided or value.is_nested:
        raise _not_ordinary(name)
    return value


def _not_ordinary(name: str) -> TypeError:
    return TypeError(f"`{name}` must be an ordinary tensor, got a sparse or nested one")


def check_device(name: str, value: Tensor, device: torch.device) -> None:
    """Refuse a tensor that is not an ordinary one on `device`."""
    if value.layout != torch.strided or value.is_nested:
        raise _not_ordinary(name)
    if value.device != device:
        raise ValueError(f"`{name}` is on {value.device} but the points are on {device}; move them to one device")


def require(condition: Tensor, message: str) -> None:
    """Raise unless the scalar `condition` holds, without stalling an accelerator or breaking a compiled graph."""
    if is_exporting():
        return
    if condition.is_mps:  # It has no assertion of its own, so there the host has to sync.
        condition = condition.cpu()
    if not condition.is_cpu or not has_values(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def check_finite(name: str, pos: Tensor, may_wait: bool = True) -> None:
    """Refuse `(N, D)` coordinates that hold NaN or infinity."""
    if not (may_wait or pos.is_cpu) or not has_values(pos):
        require(pos.isfinite().all(), f"`{name}` holds NaN or infinite coordinates")
    elif not math.isfinite(pos.detach().sum()):  # One cheap pass clears almost every input.
        rows = (~pos.isfinite()).any(1).nonzero()
        if len(rows):
            raise ValueError(
                f"`{name}` holds NaN or infinite coordinates in {len(rows)} of {len(pos)} rows, first in row "
                f"{int(rows[0])}; drop those points with `{name}.isfinite().all(1)`"
            )


def check_edge_count(num_edges: int, bytes_per_edge: int, device: torch.device, fix: str) -> None:
    """Refuse, before building it, a graph that is too large."""
    if num_edges > MAX_INDEX:
        raise ValueError(f"the graph would have {num_edges:,} edges, past the limit of {MAX_INDEX:,}; {fix}")
    check_dense_size(f"a graph of {num_edges:,} edges", num_edges * bytes_per_edge, device, fix)


def check_dense_size(what: str, num_bytes: int, device: torch.device, fix: str) -> None:
    """Refuse, before allocating it, a tensor that would take over half of the device's memory."""
    if is_traced() or num_bytes < 2**28 or device.type == "meta":
        return
    on_gpu = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    if num_bytes > total / 2:
        raise ValueError(
            f"{what} would take {num_bytes / 2**30:,.1f} GiB, too large for {total / 2**30:.1f} GiB of memory; {fix}"
        )
