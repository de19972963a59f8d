"""Each kernel builds for real GPUs, specialised as a launch would be, and keeps to what predicts its speed."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import pointgraph as pg
from pointgraph import kernels
from pointgraph.geometry.segments import reduce_segments
from pointgraph.kernels.operands import Layout, Sampling, Search
from pointgraph.layers.convolution import VoxelConv
from pointgraph.layers.fusion import call

pytestmark = [pytest.mark.triton, pytest.mark.slow]
MOST_SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
MOST_BARRIERS = {"_forward": 4, "_backward_by_target": 2, "_backward_by_source": 0, "_search": 0}
"""Those of the kernels that were timed on an H100. With five times as many, attention was five times slower."""


class Build(NamedTuple):
    name: str
    barriers: int
    spilled_bytes: int


@pytest.fixture
def built(request, wide_products, monkeypatch):
    """Launches become compilations for the test's `capability`, and nothing runs."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("interpreted kernels cannot be compiled")
    import triton
    from triton.backends.compiler import GPUTarget

    builds, capability = [], request.getfixturevalue("capability")

    def build(kernel, programs, like, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=(programs,), **options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        code, name = compiled.asm["ptx"], f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}"
        assert not re.search(r"\b(atom|red)\.", code) and compiled.metadata.shared <= MOST_SHARED_BYTES[capability]
        builds.append(Build(name, code.count("bar.sync"), int(re.findall(r"STACK:(\d+)", usage)[0])))

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Compiled kernels are kept for each device.
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr("pointgraph.kernels.cuda.launch.launch", build)
    monkeypatch.setitem(kernels._PACKAGES, "cpu", kernels.cuda)
    with torch.device("cpu"):
        kernels.find(kernels.projection, torch.empty(0))
        builds.clear()
        yield builds


each_gpu = pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)


def names(builds, module):
    return {build.name.partition(".")[2] for build in builds if build.name.startswith(module)}


def assert_lean(builds, module):
    for build in builds:
        if build.name.startswith(module):
            most = MOST_BARRIERS.get(build.name.partition(".")[2], build.barriers)
            assert build.spilled_bytes == 0 and build.barriers <= most, build


def train(layer, dtype, *arguments, autocast=False, **keywords):
    x = torch.randn(64, layer.dim, dtype=torch.float32 if autocast else dtype, requires_grad=True)
    with torch.autocast("cpu", dtype, enabled=autocast):
        out = (layer if autocast else layer.to(dtype))(x, *arguments, **keywords)
    (out[0].sum() + out[1][1].sum() if isinstance(out, tuple) else out.square().sum()).backward()


@each_gpu
@pytest.mark.parametrize(
    ("dtype", "size", "encoding"),
    [
        (torch.bfloat16, 16, None),
        (torch.bfloat16, 16, "relative"),
        (torch.float16, 24, None),
        (torch.float32, 32, "relative"),
        (torch.bfloat16, 64, "rope"),
    ],
    ids=str,
)
def test_graph_attention(built, capability, dtype, size, encoding):
    train(pg.Attention(4 * size, 4, pos_encoding=encoding), dtype, torch.randint(64, (2, 999)), pos=torch.rand(64, 3))
    assert names(built, "graph_attention") == {"_forward", "_backward_by_target", "_backward_by_source"}
    assert_lean(built, "graph_attention")


@each_gpu
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 16), (torch.float32, 3), (torch.float64, 8), (torch.bfloat16, 1024)], ids=str
)
def test_graph_attention_with_everything(built, capability, dtype, size):
    options = {
        "edge_attr": torch.randn(999, 8, requires_grad=True),
        "key_padding_mask": torch.zeros(64, requires_grad=True),
    }
    layer, edge_index = pg.Attention(2 * size, 2, attn_dropout=0.1, edge_dim=8), torch.randint(64, (2, 999))
    train(layer, dtype, edge_index, return_attention_weights=True, **options)
    assert len(names(built, "graph_attention")) == 4
    assert not any(build.spilled_bytes for build in built if build.name.startswith("graph_attention"))


@pytest.mark.parametrize("capability", MOST_SHARED_BYTES, ids="sm_{}".format)
@pytest.mark.parametrize(
    ("dtype", "size", "extras"),
    [
        (torch.bfloat16, 16, False),
        (torch.float16, 64, True),
        (torch.bfloat16, 128, False),
        (torch.float16, 256, False),
        (torch.float32, 32, False),
        (torch.float32, 24, True),
        (torch.float32, 64, False),
        (torch.float32, 128, False),
    ],
    ids=str,
)
def test_group_attention(built, capability, dtype, size, extras):
    batch = torch.arange(64) % 8 if extras else torch.arange(64) // 8
    options = {
        "mask": torch.randn(8, 8, requires_grad=True),
        "key_padding_mask": torch.zeros(64, requires_grad=True),
    }
    train(pg.Attention(3 * size, 3, attn_dropout=0.1 * extras), dtype, batch=batch, **options if extras else {})
    assert names(built, "group_attention") == {"_forward", "_backward_by_query", "_backward_by_key"}
    assert extras or not any(build.spilled_bytes for build in built if build.name.startswith("group_attention"))


@pytest.mark.parametrize("capability", MOST_SHARED_BYTES, ids="sm_{}".format)
@pytest.mark.parametrize(
    ("dtype", "width", "options"),
    [
        (torch.bfloat16, 128, {}),
        (torch.float16, 96, {"dropout": 0.1, "drop_path": 0.1, "act": "silu"}),
        (torch.bfloat16, 48, {"act": "relu"}),
        (torch.float32, 64, {}),
    ],
    ids=str,
)
def test_a_block(built, capability, dtype, width, options):
    train(
        pg.TransformerBlock(width, width // 16, **options),
        dtype,
        torch.randint(64, (2, 99)),
        autocast=dtype != torch.float32,
    )
    assert [build.name for build in built].count("projection._backward") == 3


@each_gpu
@pytest.mark.parametrize("act", [torch.nn.GELU("tanh"), torch.nn.Identity()], ids=str)
def test_an_mlp_of_odd_widths(built, capability, act):
    mlp = torch.nn.Sequential(torch.nn.Linear(7, 13, bias=False), act, torch.nn.Linear(13, 3, bias=False))
    call(mlp, torch.randn(9, 7)).sum().backward()
    assert names(built, "projection") == {"_forward", "_backward"}


@each_gpu
@pytest.mark.parametrize(
    ("dims", "k", "points_ask"), [(3, 16, True), (2, 72, True), (3, 3, False), (64, 20, True), (9, 40, False)]
)
def test_search(built, capability, dims, k, points_ask):
    points, layout = torch.rand(99, dims).double(), Layout(torch.tensor([0, 99]), torch.arange(99))
    request = Search(points, layout, None if points_ask else points, layout, k, 1.0, points_ask, 1, lambda _: 99)
    kernels.find(kernels.neighbors, points).search(request)
    assert names(built, "neighbors") == {"_make_leaves", "_make_branches", "_search", "_write_edges"}
    assert_lean(built, "neighbors")


@pytest.mark.parametrize("capability", MOST_SHARED_BYTES, ids="sm_{}".format)
@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "size", "count"),
    [
        (torch.bfloat16, 256, 256, 3, 40_000),
        (torch.bfloat16, 512, 512, 3, 99),
        (torch.float16, 6, 32, 5, 99),
        (torch.bfloat16, 54, 108, 3, 99),
        (torch.float32, 128, 128, 3, 40_000),
        (torch.float32, 1, 3, 1, 99),
    ],
    ids=str,
)
def test_convolution(built, capability, dtype, inputs, outputs, size, count):
    conv, x = VoxelConv(inputs, outputs, size).to(dtype), torch.empty(count, inputs, dtype=dtype, requires_grad=True)
    out = conv(x, torch.arange(3 * count).view(count, 3))
    out.backward(out.detach())
    assert names(built, "convolution") == {"_match_lines", "_convolve", "_sum_outer_products"}
    assert_lean(built, "convolution")


@each_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_other_kernels(built, capability, dtype):
    pos, x, order = (
        torch.rand(99, 3).double(),
        torch.randn(99, 48, dtype=dtype),
        None if dtype is torch.float32 else torch.arange(99),
    )
    layout = Layout(torch.tensor([0, 50, 99]), order)
    pg.geometry.curves.sort_along_curve(pos, layout, "z-trans" if order is None else "hilbert", exact=False)
    pg.curve_order(pos[:, :2], torch.zeros(99).long())
    for reduce in "sum", "mean", "max":
        reduce_segments(x, torch.arange(99) // 50, 2, reduce, layout)
    kernels.find(kernels.sampling, x).farthest_points(
        Sampling(pos, layout, layout.ptr[:2], layout.ptr[1:], 99, 50 * dtype.itemsize**2)
    )
    pg.RotaryEncoding()(*[x.view(99, 2, 24)] * 2, pos)
    pg.RelativeEncoding(8)(pos, torch.randint(99, (2, 9)), dtype)
    assert {build.name.partition(".")[0] for build in built} == {
        "curves",
        "segments",
        "sampling",
        "turns",
        "rotation",
        "offsets",
    }
