"""Each kernel builds for real GPUs, with the arguments that its wrapper passes."""

import os

import pytest
import torch

import pointgraph as pg
from pointgraph import kernels
from tests.reference import random_edges

pytestmark = [pytest.mark.triton, pytest.mark.slow]


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def built(request, monkeypatch):
    """Launches become compilations, listed by kernel name."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("interpreted kernels cannot be compiled")
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    names = set()

    def build(kernel, programs, *arguments, num_warps=4, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        signature = {
            each.name: "constexpr" if each.name in constants else each.annotation_type or mangle_type(given[each.name])
            for each in kernel.params
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        code = triton.compile(source, GPUTarget("cuda", request.param, 32), {"num_warps": num_warps}).asm
        assert code["cubin"] and "atom." not in code["ptx"]
        names.update({kernel.__name__} - {"_fill"})
        if kernel.__name__ == "_search":
            given["out"].fill_(1)

    monkeypatch.setattr("pointgraph.kernels.cuda.launch.launch", build)
    monkeypatch.setitem(kernels._PACKAGES, "cpu", kernels._PACKAGES["cuda"])
    return names


@pytest.mark.parametrize(
    ("dtype", "size", "extras"),
    [(torch.bfloat16, 16, False), (torch.float16, 24, True), (torch.float32, 64, True), (torch.float64, 8, True)],
)
def test_attention(built, dtype, size, extras):
    layer = pg.Attention(2 * size, 2, attn_dropout=0.1 * extras, edge_dim=3 if extras else None).to(dtype)
    x, edge_index = torch.randn(9, 2 * size, dtype=dtype), random_edges(torch.zeros(9))
    options = (
        {"edge_attr": torch.randn(18, 3, requires_grad=True), "key_padding_mask": torch.zeros(9)} if extras else {}
    )
    out, (_, weights) = layer(x, edge_index, return_attention_weights=True, **options)
    (out.sum() + weights.sum() if extras else out.sum()).backward()
    with torch.no_grad():
        layer(x, edge_index, **options)
    assert built == {"_forward", "_backward_by_target", "_backward_by_source", *["_backward_by_edge"] * extras}


def test_search(built):
    pos = torch.rand(200, 3)
    pg.knn_graph(pos, 16, loop=True)
    pg.knn(torch.rand(200, 64), torch.rand(5, 64), 128)
    pg.radius_graph(pos, 0.1, max_num_neighbors=None)
    assert built == {"_search"}
