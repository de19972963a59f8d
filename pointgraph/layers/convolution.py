"""Convolution on occupied voxels."""

import torch
from torch import Tensor, nn

from pointgraph.geometry.taps import Taps, check_kernel_size
from pointgraph.ops.convolution import convolve
from pointgraph.runtime.checks import check_count


class VoxelConv(nn.Module):
    """Submanifold convolution: a dense `conv3d` with zeros in the empty voxels, read at the occupied ones.

    Rows keep their order, and clouds never mix. `weight` is `(out, k, k, k, in)`, as in spconv's `SubMConv3d`, with
    its spatial axes in the order of the columns of `cells`.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: The kernel's side, which is odd.
        bias: Whether to add a learned bias.

    Example:
        >>> cells = torch.tensor([[0, 0, 0], [0, 0, 1], [-5, 2, 9]])
        >>> VoxelConv(4, 16)(torch.randn(3, 4), cells).shape
        torch.Size([3, 16])
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, bias: bool = True) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.kernel_size = size = check_kernel_size(kernel_size)
        self.weight = nn.Parameter(torch.empty(self.out_channels, size, size, size, self.in_channels))
        self.bias = nn.Parameter(torch.empty(self.out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters as `nn.Conv3d` does."""
        bound = (self.kernel_size**3 * self.in_channels) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor, cells: Tensor | Taps, batch: Tensor | None = None) -> Tensor:
        """Convolve the voxels' features.

        Args:
            x: `(N, in_channels)` features.
            cells: `(N, 3)` integers, unique within a cloud; or their `Taps`, which several layers can share.
            batch: `(N,)` cloud ids, in any order. `Taps` have theirs already.

        Returns:
            `(N, out_channels)` features.
        """
        if not isinstance(cells, Taps):
            cells = Taps(cells, batch, self.kernel_size)
        elif batch is not None:
            raise ValueError("`batch` cannot go with prepared taps; pass it to `Taps(cells, batch)`")
        return convolve(x, cells, self.weight, self.bias)

    def extra_repr(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}{bias}"
