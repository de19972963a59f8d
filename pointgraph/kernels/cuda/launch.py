"""Starting a Triton kernel."""

from typing import Any

import torch


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances on the device of the first argument, which need not be the current one.

    The grid has one axis, since only the first goes past 65,535.
    """
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **constants)
