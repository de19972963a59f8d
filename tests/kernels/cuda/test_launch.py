"""Our launches beside Triton's own, on a driver that only lists them."""

import contextlib
import itertools
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from pointgraph.kernels.errors import KernelError
from tests.kernels.cuda.targets import use_driver

pytestmark = [pytest.mark.triton, pytest.mark.slow]


class Pair(NamedTuple):
    source: torch.Tensor | None
    step: int


@pytest.fixture
def setting(request, monkeypatch):
    driver = use_driver(monkeypatch, getattr(request, "param", "sm_90"))
    from pointgraph.kernels.cuda.launch import launch
    from tests.kernels.cuda import samples

    for kernel in samples.copy, samples.square:
        monkeypatch.setattr(kernel, "device_caches", type(kernel.device_caches)(kernel.create_binder))
    with torch.device("cpu"):
        yield SimpleNamespace(driver=driver, launch=launch, copy=samples.copy, square=samples.square)


def variants(is_amd):
    """Each differs from the first in one thing that changes the code."""
    x = torch.empty(64)
    yield (x, Pair(x, 32), 5, 16), {}
    yield (x[1:], Pair(x, 32), 5, 16), {}
    yield (x, Pair(x[1:], 32), 5, 16), {}
    yield (x.half(), Pair(x, 32), 5, 16), {}
    yield (x, Pair(None, 32), 5, 16), {}
    for step in 1, 3, 2**31, 2**31 + 1:
        yield (x, Pair(x, step), 5, 16), {}
    yield (x, Pair(x, 32), 2**31 + 5, 16), {}
    yield (x, Pair(x, 32), 5, 32), {}
    yield (x, Pair(x, 32), 5, 16), {"num_warps": 2}
    if is_amd:  # It addresses small tensors with 32 bits. These pages are never touched.
        yield (torch.empty(2**29 + 4), Pair(x, 32), 5, 16), {}


@pytest.mark.parametrize("setting", ["sm_90", "gfx942"], indirect=True)
def test_each_call_gets_the_code_that_triton_would_choose(setting, monkeypatch):
    calls = [(arguments, options | {"num_stages": 2}) for arguments, options in variants(torch.version.hip)]
    launches = setting.driver.launches
    for arguments, options in calls:
        setting.launch(setting.copy, 7, arguments[0], *arguments, **options)
    with monkeypatch.context() as patch:
        patch.setattr(setting.copy, "run", None)  # The binder is not needed again.
        for arguments, options in calls:
            setting.launch(setting.copy, 7, arguments[0], *arguments, **options)
    for arguments, options in calls:
        setting.copy[(7,)](*arguments, **options)
    first, later, tritons = (launches[start : start + len(calls)] for start in range(0, 3 * len(calls), len(calls)))
    assert len({call.code for call in tritons}) == len(calls)
    for ours, theirs in zip(first + later, itertools.cycle(tritons)):
        assert (ours.grid, ours.code) == (theirs.grid, theirs.code)
        assert all(one is other for one, other in zip(ours.arguments, theirs.arguments, strict=True))


def test_each_launch_takes_the_current_stream(setting):
    """Capturing a CUDA graph changes it."""
    x = torch.empty(64)
    for setting.driver.stream in 3, 8:
        setting.launch(setting.copy, 1, x, x, Pair(x, 1), 5, 16)
    setting.launch(setting.copy, 0, x, x, Pair(x, 1), 5, 16)
    assert [call.stream for call in setting.driver.launches] == [3, 8]


def test_each_device_gets_its_own_code_and_stream(setting, monkeypatch):
    x, current, driver = torch.empty(64), [0], setting.driver

    @contextlib.contextmanager
    def on_device(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current[-1], raising=False)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    driver.get_current_device, driver.get_current_stream = lambda: current[-1], lambda device: (device, current[-1])
    for index in 0, 1, 0, 1:
        setting.launch(setting.copy, 1, SimpleNamespace(get_device=index.__int__), x, Pair(x, 1), 5, 16)
    assert [call.stream for call in driver.launches] == [(0, 0), (1, 1)] * 2 and current == [0]
    codes = [call.code for call in driver.launches]
    assert codes[0] != codes[1] and codes[:2] == codes[2:]


def test_a_kernel_that_does_not_compile_is_tried_once(setting, monkeypatch):
    x = torch.empty(64)
    for _ in range(2):
        with pytest.raises(KernelError, match=r"samples.copy cannot be built for this GPU: CompilationError"):
            setting.launch(setting.copy, 1, x, x, Pair(x, 1), 5, 17)
        monkeypatch.setattr(setting.copy, "run", None)


def test_a_kernel_that_does_not_fit(setting):
    x = torch.empty(64, 64, dtype=torch.float16)
    setting.driver.get_current_device = lambda: "small"
    setting.driver.utils.get_device_properties = lambda device: {"max_shared_mem": 1024}
    with pytest.raises(KernelError, match="OutOfResources"):
        setting.launch(setting.square, 1, x, x, 64)


def test_a_launch_that_the_driver_refuses(setting):
    def refuse(*arguments):
        raise RuntimeError("too many resources requested for launch")

    x, setting.driver.launcher_cls = torch.empty(64), lambda source, metadata: refuse
    with pytest.raises(KernelError, match="did not launch: too many resources"):
        setting.launch(setting.copy, 1, x, x, Pair(x, 1), 5, 16)
