"""Gradient checkpointing that leaves a module's buffers as one forward would."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pointgraph import kernels
from pointgraph.inputs import sharing
from pointgraph.runtime import settings

Result = TypeVar("Result")


def checkpointed(run: Callable[[Tensor], Result], module: nn.Module, x: Tensor) -> Result:
    """`run(x)`, which calls `module`, and is repeated in backward on copies of the buffers that it started from."""
    if torch.compiler.is_compiling():  # A compiler updates buffers once, and allows no other side effect.
        return sharing.without_sharing(checkpoint, run, x, use_reentrant=False)
    owned = [(owner._buffers, name) for owner in module.modules() for name, _ in owner.named_buffers(recurse=False)]
    before = [buffers[name].clone() for buffers, name in owned]  # type: ignore[union-attr]
    prepared, is_repeat = sharing.current(), False

    def run_or_repeat(x: Tensor) -> Result:
        nonlocal is_repeat
        if not is_repeat:
            is_repeat = True
            return run(x)
        current = [buffers[name] for buffers, name in owned]
        try:
            for (buffers, name), tensor in zip(owned, before, strict=True):
                buffers[name] = tensor.clone()
            return prepared.call(run, x)
        finally:
            for (buffers, name), kept in zip(owned, current, strict=True):
                buffers[name] = kept

    # A mode that keeps the module from fusing now will have ended when backward repeats it.
    with settings.use(settings.current()._replace(fusion=kernels.read_modes(x).may_fuse)):
        return checkpoint(run_or_repeat, x, use_reentrant=False)
