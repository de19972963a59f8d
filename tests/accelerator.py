"""Counting what a call would cost on a GPU, with or without one."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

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
FREE = {
    aten.empty,
    aten.new_empty,
    aten.empty_like,
    aten.empty_strided,
    aten._unsafe_view,
    aten.lift_fresh,
    aten.promote_types,
}
LAUNCHES = {aten.cumsum: 2, aten.repeat_interleave: 4, aten.diag_embed: 2, aten.constant_pad_nd: 2, aten.scatter_add: 2}
"""Any other operation that is not a view counts as one. A radix sort takes one for each byte of its keys, and four."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.launches, self.from_host = [], [], 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, function.overloadpacket
        by_mask = name in (aten.index, aten.index_put, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if name in WAITS or by_mask or (name is aten.repeat_interleave and keywords.get("output_size") is None):
            self.waits.append(str(name))
        self.from_host += name is aten.lift_fresh and arguments[0].dim() > 0
        if not function.is_view and name not in FREE:
            self.launches += [str(name)] * (arguments[0].itemsize + 4 if name is aten.sort else LAUNCHES.get(name, 1))
        return function(*arguments, **keywords)


@contextmanager
def as_accelerator():
    """Record waits and launches. CPU tensors deny being that, so the library does what it would do on a GPU.

    They get the Triton kernels under the `triton_kernels` fixture, and otherwise none.
    """
    recorder, stack_size = Recorder(), torch._C._len_torch_dispatch_stack

    def counted(name):
        method = getattr(torch.Tensor, name)
        return lambda *arguments, **keywords: recorder.waits.append(name) or method(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        if torch.get_default_device().type == "cuda" or kernels._PACKAGES["cpu"] is kernels.cuda:
            from pointgraph.kernels.cuda.launch import launch

            def counted_launch(kernel, programs, *arguments, **options):
                recorder.launches += [kernel.__name__] * (programs > 0)
                waits = len(recorder.waits)
                with _disable_current_modes():
                    launch(kernel, programs, *arguments, **options)
                del recorder.waits[waits:]  # The interpreter's own.

            patch.setattr("pointgraph.kernels.cuda.launch.launch", counted_launch)
        else:
            patch.setattr(kernels, "_PACKAGES", {})
        patch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
        for name in "tolist", "numpy", "cpu":
            patch.setattr(torch.Tensor, name, counted(name), raising=False)
        with recorder:
            # The library would take the recorder for a user's mode, and stop fusing.
            patch.setattr("pointgraph.runtime.modes.dispatch_modes", lambda: max(stack_size() - 1, 0))
            yield recorder
