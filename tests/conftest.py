import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from pointgraph import kernels

settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1500, derandomize=False)
settings.load_profile("quick")

OPTIONAL_PACKAGES = {"cluster": ["torch_cluster", "torch_scatter"], "triton": ["triton"]}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="device that tests create their tensors on")
    parser.addoption("--require", action="append", default=[], choices=list(OPTIONAL_PACKAGES), help="fail, not skip")


def pytest_runtest_setup(item):
    for marker, packages in OPTIONAL_PACKAGES.items():
        if item.get_closest_marker(marker) and not all(map(importlib.util.find_spec, packages)):
            stop = pytest.fail if marker in item.config.getoption("require") else pytest.skip
            stop(f"needs {' and '.join(packages)}")


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("device"))


@pytest.fixture(autouse=True)
def seeded_on_device(device):
    torch.manual_seed(0)
    torch.set_default_device(None if device.type == "cpu" else device)


@pytest.fixture(scope="session")
def scans():
    """The folder of real scans."""
    if not os.environ.get("POINTGRAPH_DATA"):
        pytest.skip("POINTGRAPH_DATA does not name the folder of real scans")
    return Path(os.environ["POINTGRAPH_DATA"])


@pytest.fixture(scope="session")
def wide_products():
    """A stand-in for `torch.mm(out_dtype=)`, which only CUDA has."""

    def multiply(left, right, out_dtype):
        assert left.dtype == right.dtype in (torch.float16, torch.bfloat16) and out_dtype == torch.float32
        return left.float() @ right.float()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", multiply, "CPU")
        yield


@pytest.fixture
def triton_kernels(device, wide_products, monkeypatch):
    """Send tensors to the Triton kernels: on a GPU as they are, elsewhere through the interpreter."""
    if device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("needs --device cuda or TRITON_INTERPRET=1")
        monkeypatch.setitem(kernels._PACKAGES, "cpu", kernels._PACKAGES["cuda"])
