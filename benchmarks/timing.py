"""Measuring time and peak memory."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

Call = Callable[[], object]
_LEAST_TURNS, _WANTED_TURNS, _PATIENCE = 3, 11, 6.0  # Fresh memory makes some calls several times slower.


@dataclass
class Contest:
    """Our call and its peers', on the same input."""

    ours: Call
    peers: dict[str, Call]
    targets: tuple[float | None, float | None] = (None, None)
    """Least speed-up, forward and with backward."""
    inputs: list[Tensor] = field(default_factory=list)
    """What to differentiate. If empty, only the forward is timed."""


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(calls: list[Call], budget: float = 1.0) -> list[float]:
    """Median milliseconds after a warm-up. The calls take turns, so that noise falls on all of them alike."""
    for call in calls:
        _seconds(call)
    samples: list[list[float]] = [[] for _ in calls]
    started = time.perf_counter()

    def is_enough() -> bool:
        turns, spent = min(map(len, samples)), time.perf_counter() - started
        return spent >= budget and turns >= (_WANTED_TURNS if spent < _PATIENCE else _LEAST_TURNS)

    while not is_enough():
        for call, times in zip(calls, samples, strict=True):
            turn_ends = time.perf_counter() + 0.05
            times.append(_seconds(call))
            while time.perf_counter() < turn_ends:
                times.append(_seconds(call))
    return [1e3 * statistics.median(times) for times in samples]


def peak_megabytes(call: Call) -> float:
    """How far memory rises during `call`: the allocator's peak on CUDA, the resident set's on Linux."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    call()
    return (_resident_peak() - before) / 1e6


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def with_backward(call: Call, inputs: list[Tensor]) -> Call:
    """`call`, then its backward from a dense gradient."""
    upstream: list[Tensor] = []

    def run() -> None:
        out = call()
        if not upstream:
            upstream.append(torch.randn_like(out))
        torch.autograd.grad(out, inputs, upstream, allow_unused=True)

    return run
