"""Running a norm or a layer scale together with what follows it, on a device that has a kernel for that."""

import torch
from torch import Tensor, nn

from pointgraph.kernels.operands import Epilogue, precise_dtype
from pointgraph.layers.resolvers import Part
from pointgraph.ops.epilogue import has_kernel
from pointgraph.runtime.checks import check_scale
from pointgraph.runtime.modes import Modes


class LayerScale(nn.Module):
    """A learned factor for each channel."""

    def __init__(self, dim: int, initial: float) -> None:
        super().__init__()
        self.initial = check_scale("layer_scale", initial)
        self.gamma = nn.Parameter(torch.full((dim,), self.initial))

    def reset_parameters(self) -> None:
        """Go back to the initial value."""
        nn.init.constant_(self.gamma, self.initial)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


def read_epilogue(module: Part | None, x: Tensor, modes: Modes) -> Epilogue | None:
    """`module(x)` as operands, if the gate has found it stock and the kernel can stand in for it."""
    if not modes.may_fuse or not has_kernel(modes):
        return None
    if type(module) is LayerScale:
        return Epilogue(x, torch.promote_types(x.dtype, module.gamma.dtype), scale=module.gamma)
    if (type(module) is not nn.LayerNorm and type(module) is not nn.RMSNorm) or module.normalized_shape != x.shape[-1:]:
        return None
    dtype = x.dtype if modes.autocast_dtype is None else precise_dtype(x)  # Autocast runs norms in float32.
    eps = torch.finfo(precise_dtype(x)).eps if module.eps is None else float(module.eps)
    return Epilogue(x, dtype, None, eps, type(module) is nn.LayerNorm, module.weight, getattr(module, "bias", None))
