"""Sweep the tilings of the GPU's kernels, and print the best beside today's.

Each round times every tiling that is one step from the best so far, after compiling them side by side. Only the
kernel's own launches are timed. On a CPU it needs `TRITON_INTERPRET=1`, and only shows that it runs.
"""

import argparse
import math
from collections.abc import Callable, Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

import pointgraph as pg
from benchmarks.inputs import cloud_ids, points
from benchmarks.timing import Call, medians, with_backward
from pointgraph import kernels
from pointgraph.geometry.segments import reduce_segments
from pointgraph.kernels.cuda import (
    convolution,
    graph_attention,
    group_attention,
    launch,
    offsets,
    projection,
    rotation,
    segments,
    turns,
)
from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.operands import GroupAttention, Layout

Tiling = int | tuple[int, ...]
_LEAST_GAIN = 1.02  # Less may be noise.
_BOUNDS = {"warps": (1, 16), "unroll": (1, 8), "stages": (1, 10)}
_GROUP_KERNELS = "_forward", "_backward_by_query", "_backward_by_key"


class Setting(NamedTuple):
    """One entry of a kernel file's tilings, and the work to time it on."""

    title: str
    table: MutableMapping
    key: object
    kernels: tuple[object, ...]
    prepare: Callable[[], Call]
    default: Tiling | None = None
    """What is used while `table` has no such entry."""


def _count() -> int:
    return 2**19 if torch.get_default_device().type == "cuda" else 2**7


def _groups(dtype: torch.dtype, size: int, is_long: bool) -> Call:
    """Windows of 1,024, or clouds of 8 to 120, straight on the kernel."""
    count = _count()
    sizes = torch.full((-(-count // 1024),), min(count, 1024)) if is_long else cloud_ids(count // 64, 8, 120).bincount()
    ptr = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    heads = torch.randn(int(ptr[-1]), 3, 4 if ptr.is_cuda else 1, size, dtype=dtype).unbind(1)
    layout = ptr, torch.arange(int(ptr[-1]))
    operands = GroupAttention(*heads, None, None, *layout, *layout, None, None, size**-0.5, 0.0)

    def run() -> None:
        group_attention.forward(operands, results := operands.allocate())
        group_attention.backward(operands, results, [heads[0]], [])

    return run


def _convolution(width: int) -> Call:
    cells = (points(_count()) / 0.3).floor().long().unique(dim=0)
    x, conv = torch.randn(len(cells), width).half().requires_grad_(), pg.VoxelConv(width, width).half()
    return with_backward(partial(conv, x, pg.Taps(cells)), [x, conv.weight])


def _block(encoding: str | None) -> Call:
    pos = points(_count())
    x, block = torch.randn(len(pos), 128).half().requires_grad_(), pg.TransformerBlock(128, 8, pos_encoding=encoding)
    return with_backward(partial(block.half(), x, pg.KNN(16)(pos), pos=pos), [x, *block.parameters()])


def _pooling() -> Callable[[], Tensor]:
    count = _count()
    x, layout = torch.randn(count, 64).half(), Layout(torch.arange(0, count + 1, 4), None)
    return partial(reduce_segments, x, torch.arange(count) // 4, count // 4, "max", layout)


def _settings() -> Iterator[Setting]:
    for size in 16, 32, 64:
        for name in _GROUP_KERNELS:
            key, kernel = (name, 2, size), getattr(group_attention, name)
            work, default = partial(_groups, torch.float16, size, True), group_attention.TILINGS[2, size]
            yield Setting("group_attention.LONG_TILINGS", group_attention.LONG_TILINGS, key, (kernel,), work, default)
    all_three = tuple(getattr(group_attention, name) for name in _GROUP_KERNELS)
    for key in group_attention.TILINGS:
        work = partial(_groups, torch.float16 if key[0] == 2 else torch.float32, key[1], False)
        yield Setting("group_attention.TILINGS", group_attention.TILINGS, key, all_three, work)
    for name in convolution.TILINGS:
        for width in 64, 256:
            title, kernel = f"convolution.TILINGS at {width} channels", getattr(convolution, name)
            yield Setting(title, convolution.TILINGS, name, (kernel,), partial(_convolution, width))
    for name in "_forward", "_backward_by_target", "_backward_by_source":
        kernel = getattr(graph_attention, name)
        yield Setting("graph_attention.TILINGS", graph_attention.TILINGS, name, (kernel,), partial(_block, None))
    yield Setting(
        "projection", vars(projection), "_ROWS", (projection._forward, projection._backward), partial(_block, None)
    )
    yield Setting("rotation", vars(rotation), "_CELLS", (rotation._rotate,), partial(_block, "rope"))
    yield Setting("turns", vars(turns), "_CELLS", (turns._turns,), partial(_block, "rope"))
    yield Setting("offsets", vars(offsets), "_EDGES", (offsets._features,), partial(_block, "relative"))
    yield Setting("segments", vars(segments), "_CELLS", (segments._reduce,), _pooling)


def _one_step_from(tiling: Tiling) -> Iterator[Tiling]:
    if isinstance(tiling, int):
        yield from (tiling // 2, tiling * 2)
        return
    for name, value in tiling._asdict().items():
        least, most = _BOUNDS.get(name, (16, 256))
        step = 3 if isinstance(tiling, convolution.Tiling) else 1  # Its three levels of loads share the stages.
        for other in (value - step, value + step) if name == "stages" else (value // 2, value * 2):
            if least <= other <= most:
                yield tiling._replace(**{name: other})


def _record(setting: Setting, work: Call, tiling: Tiling) -> list[partial]:
    """The launches of the setting's kernels under `tiling`, not yet made. Other kernels run."""
    launches, start = [], launch.launch

    def record(kernel: object, *arguments: object, **options: object) -> None:
        call = partial(start, kernel, *arguments, **options)
        if any(kernel is wanted for wanted in setting.kernels):
            launches.append(call)
        else:
            call()

    with mock.patch.dict(setting.table, {setting.key: tiling}), mock.patch.object(launch, "launch", record):
        work()
    if not launches:
        raise RuntimeError(f"the work for {setting.title} does not reach its kernel")
    return launches


def _milliseconds(launches: list[partial], on_gpu: bool) -> float:
    repeats = 5 if on_gpu else 1  # So that the host runs ahead.
    try:
        return medians([lambda: [call() for call in launches * repeats]], budget=0.1)[0] / repeats
    except KernelError:  # It does not fit this GPU.
        return math.inf


def sweep(setting: Setting, rounds: int) -> str:
    """A line of the report."""
    work, on_gpu, times = setting.prepare(), torch.get_default_device().type == "cuda", {}
    today = best = setting.table.get(setting.key, setting.default)
    for _ in range(rounds):
        untried = [tiling for tiling in (best, *_one_step_from(best)) if tiling not in times]
        recorded = {tiling: _record(setting, work, tiling) for tiling in untried}
        with ThreadPoolExecutor() as pool:  # Failures show when they are timed.
            for call in [call for launches in recorded.values() for call in launches if on_gpu]:
                pool.submit(launch.compile_kernel, call.args[0], call.args[3:], call.keywords)
        times |= {tiling: _milliseconds(launches, on_gpu) for tiling, launches in recorded.items()}
        fastest = min(times, key=times.__getitem__)
        if times[fastest] * _LEAST_GAIN > times[best]:
            break
        best = fastest
    verdict = "keep it" if best == today else f"best {best}, {times[best]:.3f} ms"
    return f"{setting.title}, {setting.key}: today {today}, {times[today]:.3f} ms; {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="sweep the settings whose title or key holds one of these")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    if arguments.device == "cpu":
        kernels._PACKAGES["cpu"] = kernels.cuda
    for setting in _settings():
        if not arguments.only or any(text in f"{setting.title}, {setting.key}" for text in arguments.only):
            print(sweep(setting, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
