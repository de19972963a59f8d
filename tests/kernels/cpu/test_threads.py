import numpy as np
import pytest
import torch

from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.cpu.runtime.threads import map_on_threads


@pytest.fixture(params=[1, 2, 5], autouse=True)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@Kernel
def add_start(start, stop, out, refused):
    if start == refused:
        raise ValueError("refused")
    for item in range(start, stop):
        out[item] += start + 1


@pytest.mark.parametrize(("size", "grain"), [(0, 4), (3, 4), (10, 4), (12, 4), (5000, 3)])
def test_each_range_runs_once(size, grain):
    out = np.zeros(size + grain, np.int64)
    add_start.parallel(size, grain, out, -1)
    assert out.tolist() == [item // grain * grain + 1 for item in range(size)] + [0] * grain


@pytest.mark.parametrize("refused", [0, 96])
def test_a_kernel_error_reaches_the_caller(refused):
    with pytest.raises(ValueError, match="refused"):
        add_start.parallel(100, 4, np.zeros(100, np.int64), refused)


def test_kernels_launch_from_inside_the_pool():
    def total(size):
        add_start.parallel(size, 1, out := np.zeros(size, np.int64), -1)
        return out.sum()

    assert map_on_threads(total, [10, 100, 4]) == [55, 5050, 10]


def test_a_python_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        map_on_threads(lambda item: 1 / item, [1, 2, 0])
