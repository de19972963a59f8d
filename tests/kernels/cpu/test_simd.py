import numpy as np
import torch

from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.cpu.runtime.simd import exp2, load, store


@Kernel
def _exp2(x, out):
    for row in range(len(x)):
        store(out, row, 0, exp2(load(x, row, 0, 8)))


@Kernel
def _copy(x, out):
    for row in range(len(x)):
        store(out, row, 0, load(x, row, 0, 8))


def test_exp2_is_within_two_ulps():
    x = np.linspace(-126, 0, 800_000, dtype=np.float32).reshape(-1, 8)
    x[0, :3] = -np.inf, -1e30, np.nan
    out = np.empty_like(x)
    _exp2(x, out)
    assert out[0, :2].tolist() == [0, 0] and np.isnan(out[0, 2])
    assert np.abs(out[1:] / np.exp2(x[1:].astype(np.float64)) - 1).max() < 2 * 2.0**-23


def test_bfloat16_rounds_as_torch_does():
    x = torch.randint(-(2**31), 2**31, (10_000, 8), device="cpu").int()
    x[:100] = x[:100] & ~0xFFFF | 0x8000  # Exactly half-way.
    x, out = x.view(torch.float32), torch.empty(10_000, 8, dtype=torch.bfloat16, device="cpu")
    _copy(x, out)
    torch.testing.assert_close(out, x.bfloat16(), atol=0, rtol=0, equal_nan=True)
