"""A norm or a layer scale, with the cast, activation, rotation or residual that follows it, as one operation."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pointgraph import kernels
from pointgraph.kernels.elementwise import ACTIVATIONS
from pointgraph.kernels.operands import Epilogue, Results, Rotation, precise_dtype
from pointgraph.kernels.operation import Operation
from pointgraph.ops.positions import plain_rotation
from pointgraph.ops.projection import add_branch
from pointgraph.runtime.modes import Modes


def has_kernel(modes: Modes) -> bool:
    """Whether the operation is faster than its modules. Only GPUs have the kernel, and a compiler makes its own."""
    return hasattr(modes.kernels, "epilogue") and not torch.compiler.is_compiling()


def run_epilogue(operands: Epilogue, modes: Modes) -> Tensor:
    """See `Epilogue`."""
    kernel = getattr(modes.kernels, "epilogue", None)
    is_served = kernel and _is_consistent(operands, kernel.DTYPES) and 0 < operands.x.shape[-1] <= kernel.MAX_WIDTH
    (out,) = _epilogue(operands, kernel if is_served else None, modes)
    assert out is not None
    return out


def _is_consistent(operands: Epilogue, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Kernels trust shapes and devices, so whatever does not fit goes to torch, for its errors."""
    x, table = operands.x, operands.table
    if x.dim() not in (2, 3) or (x.dim() == 3 and operands.row_scale is not None):
        return False
    for tensor, shape in (
        (x, x.shape),
        (operands.bias, x.shape[-1:]),
        (operands.scale, x.shape[-1:]),
        (operands.shift, x.shape[-1:]),
        (operands.row_scale, (x.shape[0], 1)),
        (operands.residual, x.shape),
        (table, (x.shape[0], 1 if table is None or table.shape[1] == 1 else x.shape[1], x.shape[-1])),
    ):
        if tensor is not None and (tensor.shape != shape or tensor.device != x.device or tensor.dtype not in dtypes):
            return False
    return operands.dtype in dtypes


def _plain(operands: Epilogue) -> Results:
    x = operands.x.to(precise_dtype(operands.x))
    x = x if operands.bias is None else x + operands.bias
    if operands.eps is not None:
        x = (F.layer_norm if operands.centres else F.rms_norm)(x, x.shape[-1:], eps=operands.eps)
    x = x if operands.scale is None else x * operands.scale
    x = ACTIVATIONS[operands.activation][0](x if operands.shift is None else x + operands.shift)
    x = x if operands.table is None else plain_rotation(Rotation(x, operands.table))[0]
    return [add_branch(operands.residual, x, operands.row_scale).to(operands.dtype)]


_epilogue = Operation("epilogue", Epilogue, kernels.epilogue, _plain)
