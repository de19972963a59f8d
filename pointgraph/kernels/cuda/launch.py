"""Starting a Triton kernel."""

import torch
import triton
from torch import Tensor

from pointgraph.kernels.memory import in_memory


def launch(kernel: triton.JITFunction, programs: int, *arguments: object, **constants: object) -> None:
    """Run `programs` instances on the device of the first argument, which need not be the current one.

    The grid has one axis, since only the first goes past 65,535.
    """
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](
                *[in_memory(each) if isinstance(each, Tensor) else each for each in arguments], **constants
            )
