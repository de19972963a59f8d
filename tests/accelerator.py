"""Counting what a call would cost on a GPU, with or without one."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pointgraph import kernels

aten = torch.ops.aten
WAITS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten._unique2,
    aten.unique_consecutive,
    aten.unique_dim,
    aten.equal,
}
"""Each gives Python a value, or a tensor whose size is one."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, function.overloadpacket
        by_mask = name in (aten.index, aten.index_put, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if name in WAITS or by_mask or (name is aten.repeat_interleave and keywords.get("output_size") is None):
            self.waits.append(str(name))
        return function(*arguments, **keywords)


@contextmanager
def as_accelerator():
    """Record the waits. CPU tensors deny being that, so the library does what it would do on a GPU."""
    recorder, stack_size = Recorder(), torch._C._len_torch_dispatch_stack

    def counted(name):
        method = getattr(torch.Tensor, name)
        return lambda *arguments, **keywords: recorder.waits.append(name) or method(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        if torch.get_default_device().type == "cpu":
            patch.setattr(kernels, "_PACKAGES", {})
            patch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
        for name in "tolist", "numpy", "cpu":
            patch.setattr(torch.Tensor, name, counted(name), raising=False)
        with recorder:
            # The library would take the recorder for a user's mode, and stop fusing.
            patch.setattr("pointgraph.modes.dispatch_modes", lambda: max(stack_size() - 1, 0))
            yield recorder
