"""Each kernel builds for real GPUs, specialised as a launch would be, and keeps to what predicts its speed."""

import re
from typing import NamedTuple

import pytest
import torch

import pointgraph as pg
from pointgraph import kernels
from pointgraph.geometry.segments import reduce_segments
from pointgraph.kernels.operands import Layout, Sampling, Search
from pointgraph.layers.convolution import VoxelConv
from pointgraph.layers.fusion import call, call_norm
from tests.kernels.cuda.targets import MOST_SHARED_BYTES, first_loop_with_exponentials, spilled_bytes, use_driver

pytestmark = [pytest.mark.triton, pytest.mark.slow]
MOST_BARRIERS = {"_forward": 4, "_backward_by_target": 2, "_backward_by_source": 0, "_search": 0}
"""Those of the kernels that were timed on an H100. With five times as many, attention was five times slower."""


class Build(NamedTuple):
    name: str
    compiled: object
    barriers: int = 0
    """Counted for NVIDIA's GPUs only, like `spilled_bytes`."""
    spilled_bytes: int = 0


@pytest.fixture
def built(request, wide_products, monkeypatch):
    """Launches become compilations for the test's `target`, and nothing runs."""
    builds, target = [], request.getfixturevalue("target")
    use_driver(monkeypatch, target)
    from pointgraph.kernels.cuda.launch import compile_kernel

    def build(kernel, programs, like, *arguments, **options):
        compiled = compile_kernel(kernel, arguments, options)
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}"
        assert not re.search(r"\btt\.atomic", compiled.asm["ttir"])
        assert compiled.metadata.shared <= MOST_SHARED_BYTES[target], name
        if "ptx" in compiled.asm:
            builds.append(Build(name, compiled, compiled.asm["ptx"].count("bar.sync"), spilled_bytes(compiled)))
        else:
            assert compiled.asm["hsaco"]
            builds.append(Build(name, compiled))

    monkeypatch.setattr("pointgraph.kernels.cuda.launch.launch", build)
    monkeypatch.setitem(kernels._PACKAGES, "cpu", kernels.cuda)
    with torch.device("cpu"):
        kernels.find(kernels.projection, torch.empty(0))
        builds.clear()
        yield builds


each_gpu = pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942", "gfx1100"])
each_size_of_memory = pytest.mark.parametrize("target", MOST_SHARED_BYTES)
NVIDIA, AMD = ("sm_80", "sm_86", "sm_90"), ("gfx942", "gfx1100")


def on(targets, *cases):
    """AMD's compiler takes up to a minute over the widest tiles, so it gets narrower ones."""
    return [(target, *case) for case in cases for target in targets]


def names(builds, module):
    return {build.name.partition(".")[2] for build in builds if build.name.startswith(module)}


def assert_lean(builds, module):
    for build in builds:
        if build.name.startswith(module):
            most = MOST_BARRIERS.get(build.name.partition(".")[2], build.barriers)
            assert build.spilled_bytes == 0 and build.barriers <= most, (build.name, *build[2:])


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
def test_graph_attention(built, target, dtype, size, encoding):
    train(pg.Attention(4 * size, 4, pos_encoding=encoding), dtype, torch.randint(64, (2, 999)), pos=torch.rand(64, 3))
    assert names(built, "graph_attention") == {"_forward", "_backward_by_target", "_backward_by_source"}
    assert_lean(built, "graph_attention")


@pytest.mark.parametrize(
    ("target", "dtype", "size"),
    on(("sm_80", "sm_90", *AMD), (torch.bfloat16, 16), (torch.float32, 3), (torch.float64, 8))
    + on(("sm_80", "sm_90"), (torch.bfloat16, 1024)),
    ids=str,
)
def test_graph_attention_with_everything(built, target, dtype, size):
    options = {
        "edge_attr": torch.randn(999, 8, requires_grad=True),
        "key_padding_mask": torch.zeros(64, requires_grad=True),
    }
    layer, edge_index = pg.Attention(2 * size, 2, attn_dropout=0.1, edge_dim=8), torch.randint(64, (2, 999))
    train(layer, dtype, edge_index, return_attention_weights=True, **options)
    assert len(names(built, "graph_attention")) == 4
    assert not any(build.spilled_bytes for build in built if build.name.startswith("graph_attention"))


@each_size_of_memory
@pytest.mark.parametrize(
    ("dtype", "size", "extras"),
    [
        (torch.bfloat16, 16, False),
        (torch.float16, 64, True),
        (torch.bfloat16, 64, False),
        (torch.bfloat16, 128, False),
        (torch.float16, 256, False),
        (torch.float32, 32, False),
        (torch.float32, 24, True),
        (torch.float32, 64, False),
        (torch.float32, 128, False),
    ],
    ids=str,
)
def test_group_attention(built, target, dtype, size, extras):
    batch = torch.arange(64) % 8 if extras else torch.arange(64) // 8
    options = {
        "mask": torch.randn(8, 8, requires_grad=True),
        "key_padding_mask": torch.zeros(64, requires_grad=True),
    }
    train(pg.Attention(3 * size, 3, attn_dropout=0.1 * extras), dtype, batch=batch, **options if extras else {})
    assert names(built, "group_attention") == {"_forward", "_backward_by_query", "_backward_by_key"}
    assert extras or not any(build.spilled_bytes for build in built if build.name.startswith("group_attention"))


def attend_in_long_groups(dtype, size, kind):
    """Patches of 1,024 that borrow keys, two sorted clouds, or 32 latents that read one cloud."""
    packed = torch.empty(4000, 3, 4, size, dtype=dtype, requires_grad=True)
    query, key, value = packed.unbind(1)
    if kind == "patches":
        with pg.disable_kernels():
            pattern = pg.CurvePatches(1024)(torch.randint(99, (4000, 3)))
    else:
        pattern = pg.Global()(torch.rand(4000, 3), torch.arange(4000) // 2100) if kind == "clouds" else None
    out = pg.functional.attention(query[:32] if kind == "latents" else query, key, value, pattern)
    out.backward(out.detach())


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "patches"), (torch.float16, "clouds")], ids=str)
def test_small_heads_take_few_instructions_for_each_exponential(built, target, dtype, kind, monkeypatch):
    """A multiprocessor issues 8 in the time of one exponential, so beyond that they decide the speed."""
    monkeypatch.setattr("pointgraph.kernels.cuda.launch.PROGRAMS_TO_FILL", 1)  # As if there were many such groups.
    attend_in_long_groups(dtype, 16, kind)
    assert len(names(built, "group_attention")) == len(built) == 3
    for build in built:
        loop = first_loop_with_exponentials(build.compiled)
        assert loop.total() <= 9 * loop["MUFU.EX2"] and not build.spilled_bytes, (build.name, loop)


@each_gpu
@pytest.mark.parametrize(("size", "kind"), [(16, "patches"), (32, "latents")])
def test_borrowed_and_split_keys(built, target, size, kind):
    attend_in_long_groups(torch.bfloat16, size, kind)
    assert ("_join_splits" in names(built, "group_attention")) == bool(names(built, "partial")) == (kind == "latents")


@pytest.mark.parametrize(
    ("target", "dtype", "width", "options"),
    on(
        NVIDIA,
        (torch.bfloat16, 128, {}),
        (torch.float16, 96, {"dropout": 0.1, "drop_path": 0.1, "act": "silu"}),
        (torch.bfloat16, 48, {"act": "relu"}),
        (torch.float32, 64, {}),
    )
    + on(AMD, (torch.bfloat16, 64, {"dropout": 0.1, "drop_path": 0.1}), (torch.float32, 16, {})),
    ids=str,
)
def test_a_block(built, target, dtype, width, options):
    train(
        pg.TransformerBlock(width, width // 16, **options),
        dtype,
        torch.randint(64, (2, 99)),
        autocast=dtype != torch.float32,
    )
    assert [build.name for build in built].count("projection._backward") == 3


@each_gpu
@pytest.mark.parametrize("act", [torch.nn.GELU("tanh"), torch.nn.Identity()], ids=str)
def test_an_mlp_of_odd_widths(built, target, act):
    mlp = torch.nn.Sequential(torch.nn.Linear(7, 13, bias=False), act, torch.nn.Linear(13, 3, bias=False))
    call(mlp, torch.randn(9, 7)).sum().backward()
    assert names(built, "projection") == {"_forward", "_backward"}


@each_gpu
@pytest.mark.parametrize(
    ("dims", "k", "points_ask"), [(3, 16, True), (2, 72, True), (3, 3, False), (64, 20, True), (9, 40, False)]
)
def test_search(built, target, dims, k, points_ask):
    points, layout = torch.rand(99, dims).double(), Layout(torch.tensor([0, 99]), torch.arange(99))
    request = Search(points, layout, None if points_ask else points, layout, k, 1.0, points_ask, 1, lambda _: 99)
    kernels.find(kernels.neighbors, points).search(request)
    assert names(built, "neighbors") == {"_make_leaves", "_make_branches", "_search", "_write_edges"}
    assert_lean(built, "neighbors")


@each_size_of_memory
@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "size", "count"),
    [
        (torch.bfloat16, 256, 256, 3, 70_000),
        (torch.bfloat16, 512, 512, 3, 99),
        (torch.float16, 6, 32, 5, 99),
        (torch.bfloat16, 54, 108, 3, 99),
        (torch.float32, 128, 128, 3, 70_000),
        (torch.float32, 1, 3, 1, 99),
    ],
    ids=str,
)
def test_convolution(built, target, dtype, inputs, outputs, size, count):
    conv, x = VoxelConv(inputs, outputs, size).to(dtype), torch.empty(count, inputs, dtype=dtype, requires_grad=True)
    out = conv(x, torch.arange(3 * count).view(count, 3))
    out.backward(out.detach())
    assert names(built, "kernel_map") == {"_match_lines", "_rank_rows", "_list_taps", "_list_tiles"}
    assert names(built, "convolution") == {"_convolve", "_sum_outer_products"}
    assert_lean(built, "convolution")


@each_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_other_kernels(built, target, dtype):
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


@each_gpu
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 384), (torch.float32, 144)], ids=str)
def test_the_epilogues_of_a_wide_block(built, target, dtype, width):
    options = {"qkv_bias": True, "qk_norm": True, "pos_encoding": "rope", "dropout": 0.1, "drop_path": 0.1}
    block = pg.TransformerBlock(width, width // 16, layer_scale=0.1 if dtype is torch.float32 else None, **options)
    train(block, dtype, torch.randint(64, (2, 99)), pos=torch.rand(64, 3), autocast=dtype is not torch.float32)
    assert names(built, "epilogue") == {"_forward", "_backward"}
    assert not any(build.spilled_bytes for build in built if build.name.startswith("epilogue"))


@each_gpu
def test_the_widest_norm(built, target):
    norm = torch.nn.LayerNorm(4096)
    call_norm(norm, torch.randn(9, 4096), torch.nn.GELU()).sum().backward()
    assert names(built, "epilogue") == {"_forward", "_backward"} and not any(build.spilled_bytes for build in built)
