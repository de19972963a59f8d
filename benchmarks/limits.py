"""Figures without a peer: growth, memory, start-up, and distance from the hardware's limits."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

import pointgraph as pg
from benchmarks import graphs
from benchmarks.inputs import points
from benchmarks.peers import Block, ConvAttention
from benchmarks.timing import Call, medians, peak_megabytes, with_backward
from tests.reference import saved_bytes

_START_UP = """
import time, torch, torch_geometric
times = [time.perf_counter()]
import pointgraph
times.append(time.perf_counter())
pointgraph.TransformerBlock(64, 4)(torch.randn(999, 64), torch.randint(999, (2, 9999))).sum().backward()
times.append(time.perf_counter())
print(times[1] - times[0], times[2] - times[1])
"""


def _training_step(count: int) -> Call:
    block, x = pg.TransformerBlock(64, 4), graphs.features(count, 64)
    return with_backward(partial(block, x, graphs.graph(count)), [x, *block.parameters()])


def _growth() -> Iterator[tuple[str, str]]:
    geometry = {
        "`knn_graph`": lambda count: partial(pg.knn_graph, points(count), 16),
        "`radius_graph`": lambda count: partial(pg.radius_graph, points(count), 0.4),
        "`fps`": lambda count: partial(pg.fps, points(count), ratio=1 / 16),
    }
    for name, make in [("block with backward", _training_step), *geometry.items()]:
        counts = [100_000, 1_000_000] + [5_000_000] * (name in geometry)
        calls = [make(count) for count in counts]
        measured = zip(counts, medians(calls), map(peak_megabytes, calls), strict=True)
        yield name, "; ".join(f"{count / 1e6:g}M points: {ms:,.0f} ms, {mb:,.0f} MB" for count, ms, mb in measured)


def _start_up() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        run = partial(
            subprocess.check_output, [sys.executable, "-c", _START_UP], env=os.environ | {"NUMBA_CACHE_DIR": folder}
        )
        (_, cold), (imported, warm) = (map(float, run().split()) for _ in range(2))
    yield "`import pointgraph`, after PyG", f"{imported:.2f} s"
    yield "A block's first step", f"{cold:.1f} s with an empty kernel cache, {warm:.2f} s after"


def _on_the_tile() -> Iterator[tuple[str, str]]:
    x, edge_index, block = graphs.features("tile", 64), graphs.graph("tile"), pg.TransformerBlock(64, 4)
    graph = pg.Graph(edge_index, len(x))
    ours, peer = (saved_bytes(partial(module, x, edge_index)) / 1e6 for module in (block, Block(ConvAttention, 64, 4)))
    ours += sum(index.nbytes for index in (graph._edges, *graph._by_target, *graph._by_target)) / 1e6
    yield "Kept for backward by a block, its graph included", f"{ours:,.0f} MB, {peer / ours:.1f}x less than eager PyG"

    heads, (source, target), square = (
        [torch.randn(len(x), 4, 16) for _ in range(3)],
        torch.randn(2, 2**26),
        torch.randn(2048, 2048),
    )
    product = partial(torch.ops.mkldnn._linear_pointwise, square, square, None, "none", [], "")
    with torch.no_grad():
        calls = [
            product,
            partial(target.copy_, source),
            partial(pg.functional.attention, *heads, graph),
            partial(block, x, graph),
        ]
        product_ms, copy_ms, kernel_ms, block_ms = medians(calls, budget=3)
    flops, bandwidth = 2 * 2048**3 / product_ms, 2 * source.nbytes / copy_ms
    yield "The machine", f"{flops / 1e6:.0f} GFLOP/s in a large matrix product, {bandwidth / 1e6:.0f} GB/s in a copy"
    kernel_flops, kernel_bytes = 4 * 64 * graph.num_edges, 4 * x.nbytes + 8 * graph.num_edges
    for name, ms, work, traffic in [
        ("`attention`", kernel_ms, kernel_flops, kernel_bytes),
        ("Block", block_ms, kernel_flops + 24 * 64**2 * len(x), kernel_bytes + 9 * x.nbytes),
    ]:
        shares = (
            f"{work / ms / flops:.0%} of the arithmetic limit and {traffic / ms / bandwidth:.0%} of the memory limit"
        )
        yield f"{name} forward, tile", f"{ms:.1f} ms: {shares}"


def figures() -> Iterator[tuple[str, str]]:
    yield from _on_the_tile()
    yield from _growth()
    yield from _start_up()
