"""Python's share of a repeated call, which decides the time of small input and, on a GPU, of most input."""

import sys
from pathlib import Path

import pytest
import torch

import pointgraph as pg

PACKAGE = str(Path(pg.__file__).parent)


@pytest.fixture(autouse=True)
def on_the_cpu(device):
    if device.type != "cpu":
        pytest.skip("the counts are those of the CPU's kernels")


def calls_inside_the_package(call):
    call(), call()
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(file.startswith(PACKAGE) for file in files)


def test_a_block_on_a_prepared_graph():
    x, pos = torch.randn(2000, 64, requires_grad=True), torch.rand(2000, 3)
    block, graph = pg.TransformerBlock(64, 4, pos_encoding="relative"), pg.KNN(16)(pos)
    assert 0 < calls_inside_the_package(lambda: block(x, graph, pos=pos)) <= 120
    assert calls_inside_the_package(lambda: block(x, graph, pos=pos).sum().backward()) <= 300


@pytest.mark.slow
def test_a_training_step_of_ptv3():
    model, x = pg.PointTransformerV3(4, 3, 0.02), torch.randn(2000, 4)
    hierarchy = model.prepare(torch.rand(2000, 3), torch.arange(2000) // 1200)
    assert 0 < calls_inside_the_package(lambda: model(x, hierarchy=hierarchy).sum().backward()) <= 8000
