import os

import pytest

from pointgraph import kernels


@pytest.fixture
def triton_kernels(device, monkeypatch):
    """Send tensors to the Triton kernels: on a GPU as they are, elsewhere through the interpreter."""
    if device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("needs --device cuda or TRITON_INTERPRET=1")
        monkeypatch.setitem(kernels._PACKAGES, "cpu", kernels._PACKAGES["cuda"])
