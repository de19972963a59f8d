"""Compiled loops: Numba in `cpu`, Triton in `cuda`. Files of one name offer the same functions.

Only this file knows which exist. It imports them on first use, so importing the library compiles nothing.
"""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from pointgraph.kernels import cpu, cuda
from pointgraph.runtime import settings
from pointgraph.runtime.checks import warn_once
from pointgraph.runtime.modes import Modes, autocast_dtype, has_global_hook, has_mode, is_exporting, is_transformed

if TYPE_CHECKING:  # An editor follows each name to a kernel's file, and a type checker holds calls to it.
    from pointgraph.kernels.cpu import (
        convolution,
        edges,
        graph_attention,
        group_attention,
        neighbors,
        normals,
        offsets,
        projection,
        rotation,
        sampling,
        strided,
    )
    from pointgraph.kernels.cuda import curves, epilogue, segments, turns, unpooling
else:
    convolution, curves, edges, neighbors, sampling = "convolution", "curves", "edges", "neighbors", "sampling"
    graph_attention, group_attention, projection = "graph_attention", "group_attention", "projection"
    offsets, rotation, segments, turns = "offsets", "rotation", "segments", "turns"
    epilogue, unpooling = "epilogue", "unpooling"
    normals, strided = "normals", "strided"

Name = TypeVar("Name")
_PACKAGES = {"cpu": cpu, "cuda": cuda}
_OPERATIONS = convolution, graph_attention, group_attention, offsets, projection, rotation, segments
_OWN_OPERATIONS = {cpu.__name__: (strided,), cuda.__name__: (epilogue, turns, unpooling)}
has_thread_pool = not (multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) == "fork")
"""False in a forked child, which inherits the bookkeeping of torch's pool but not its threads."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(has_thread_pool=False))


class Adjacency(NamedTuple):
    """Edges grouped by one of their ends, in int32: node `n` owns slots `ptr[n]` to `ptr[n + 1]`."""

    ptr: Tensor
    neighbor: Tensor
    """The other end of the edge in each slot."""
    edge_id: Tensor
    """The caller's number for the edge in each slot."""


@contextmanager
def disable_kernels() -> Iterator[None]:
    """Run this thread's calls inside the block on plain tensor operations, with none of the library's kernels.

    Results stay the same, to rounding and random draws. `POINTGRAPH_DISABLE_KERNELS=1` does this for a whole process.
    """
    with settings.use(settings.current()._replace(kernels=False)):
        yield


def find(name: Name, tensor: Tensor, even_if_disabled: bool = False) -> Name | None:
    """The kernel file `name` for the device of `tensor`, or `None` if there is none to use."""
    if not even_if_disabled and not settings.current().kernels:
        return None
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    package = _PACKAGES.get(device.partition(":")[0])
    return getattr(package, str(name)) if package and _is_usable(package.__name__, str(name), device) else None


def read_modes(tensor: Tensor) -> Modes:
    """How operations on `tensor` are to run now. The kernel files of operations are attributes of its `kernels`."""
    chosen, is_observed = settings.current(), has_mode()
    is_recorded = torch.compiler.is_compiling() or torch._C._is_tracing()
    is_watched = is_observed or is_recorded or torch.autograd._profiler_enabled()
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    package = _PACKAGES.get(device.partition(":")[0])
    is_barred = not chosen.kernels or is_transformed() or (is_recorded and is_exporting())
    is_usable = _has_operations if is_recorded else _import_operations
    package = package if package and not is_barred and is_usable(package.__name__, device) else None
    is_patched = torch.nn.functional.linear is not torch._C._nn.linear
    may_fuse = chosen.fusion and not (is_observed or is_patched or has_global_hook())
    return Modes(package, is_watched, autocast_dtype(tensor), chosen.attention_backend, may_fuse)


@torch.compiler.assume_constant_result
def _is_usable(package: str, name: str, device: str) -> bool:
    return _import(package, name, device)


@torch.compiler.assume_constant_result
def _has_operations(package: str, device: str) -> bool:
    return _import_operations(package, device)


@cache
def _import_operations(package: str, device: str) -> bool:
    return all(_import(package, str(name), device) for name in (*_OPERATIONS, *_OWN_OPERATIONS[package]))


@cache
def _import(package: str, name: str, device: str) -> bool:
    if find_spec(f"{package}.{name}") is None:
        return False
    try:
        with _disable_current_modes():
            import_module(f"{package}.probe").run(device)
        return bool(import_module(f"{package}.{name}"))
    except Exception as error:  # A compiler that does not fit its surroundings can raise anything.
        warn_once(package, f"kernels cannot run on {device}, so slower tensor operations take their place", error)
        return False
