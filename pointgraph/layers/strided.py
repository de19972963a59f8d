"""Convolutions between a voxel grid and a coarser one."""

import torch
from torch import Tensor, nn

from pointgraph.geometry.strides import StridedTaps
from pointgraph.layers.pooling import Pooled
from pointgraph.ops.strided import convolve_strided
from pointgraph.runtime.checks import check_count


class _Strided(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, bias: bool = True) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.stride = check_count("stride", stride)
        self.weight = nn.Parameter(torch.empty(out_channels, stride, stride, stride, in_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters as `nn.Conv3d` does."""
        bound = (self.stride**3 * self.in_channels) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def _read_taps(self, cells: Tensor | StridedTaps, batch: Tensor | None) -> StridedTaps:
        if not isinstance(cells, StridedTaps):
            return StridedTaps(cells, batch, self.stride)
        if batch is not None:
            raise ValueError("`batch` cannot go with prepared taps; pass it to `StridedTaps(cells, batch, stride)`")
        return cells

    def extra_repr(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, stride={self.stride}{bias}"


class StridedVoxelConv(_Strided):
    """Sparse convolution whose kernel is its stride: each block of `stride ** 3` cells becomes one coarser voxel.

    It is a dense `conv3d` with zeros in the empty voxels, at the cost of the occupied ones. `weight` is
    `(out, stride, stride, stride, in)`, as in spconv's `SparseConv3d`.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        stride: The side of a block, and of the kernel.
        bias: Whether to add a learned bias.

    Example:
        >>> cells = torch.tensor([[0, 0, 0], [0, 0, 1], [-5, 2, 9]])
        >>> pooled = StridedVoxelConv(4, 16, stride=2)(torch.randn(3, 4), cells)
        >>> pooled.x.shape, pooled.pos.tolist()
        (torch.Size([2, 16]), [[-3, 1, 4], [0, 0, 0]])
    """

    def forward(self, x: Tensor, cells: Tensor | StridedTaps, batch: Tensor | None = None) -> Pooled:
        """Convolve the voxels' features.

        Args:
            x: `(N, in_channels)` features.
            cells: `(N, 3)` integers, unique within a cloud; or their `StridedTaps`.
            batch: `(N,)` cloud ids, in any order. `StridedTaps` have theirs already.

        Returns:
            The coarser voxels, ordered by cloud and then by cell. Their `pos` holds their cells, `cells // stride`.
        """
        taps = self._read_taps(cells, batch)
        out, voxels = convolve_strided(x, taps, self.weight, self.bias, is_inverse=False), taps._voxels
        return Pooled(out, taps._cells.clone(), voxels.batch.clone(), voxels.index.clone())


class InverseVoxelConv(_Strided):
    """The way back from a `StridedVoxelConv`: a dense `conv_transpose3d`, worked out only at the occupied voxels.

    `weight` is `(out, stride, stride, stride, in)`, as in spconv's `SparseInverseConv3d`.

    Args:
        in_channels: Channels of the coarser voxels.
        out_channels: Channels of the output.
        stride: That of the `StridedVoxelConv`.
        bias: Whether to add a learned bias.

    Example:
        >>> cells = torch.tensor([[0, 0, 0], [0, 0, 1], [-5, 2, 9]])
        >>> InverseVoxelConv(16, 4, stride=2)(torch.randn(2, 16), cells).shape
        torch.Size([3, 4])
    """

    def forward(self, x: Tensor, cells: Tensor | StridedTaps, batch: Tensor | None = None) -> Tensor:
        """Spread the coarser voxels' features over the finer ones.

        Args:
            x: `(V, in_channels)` features, in the order of the `StridedVoxelConv`'s result.
            cells: The finer cells or the `StridedTaps`, as that layer was given them.
            batch: Likewise.

        Returns:
            `(N, out_channels)` features, in the order of `cells`.
        """
        return convolve_strided(x, self._read_taps(cells, batch), self.weight, self.bias, is_inverse=True)
