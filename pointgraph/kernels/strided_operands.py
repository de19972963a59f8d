"""What a convolution whose kernel is its stride is given."""

from typing import NamedTuple

from torch import Tensor

from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Results


class StridedConvolution(NamedTuple):
    """From N voxels to the V coarser ones that hold them, or back if it `is_inverse`."""

    x: Tensor
    weight: Tensor
    """`(out, taps, in)`."""
    bias: Tensor | None
    tap: Tensor
    """`(N,)` the tap that each finer voxel lies under."""
    parent: Tensor
    """`(N,)` its coarser voxel."""
    ptr: Tensor
    order: Tensor
    """With `ptr`, the `Layout` of the finer voxels by `parent`."""
    is_inverse: bool

    def allocate(self) -> Results:
        """The convolved features."""
        rows = self.tap.shape[0] if self.is_inverse else self.ptr.shape[0] - 1
        return [empty((rows, self.weight.shape[0]), self.x)]
