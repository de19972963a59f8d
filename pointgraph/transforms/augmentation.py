"""Random rotations and flips. They draw from Python's `random`, as PyG's do, so a seed gives the same angles."""

import math
import random
from collections.abc import Callable, Sequence
from numbers import Real

from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pointgraph.geometry.points import as_points
from pointgraph.runtime.checks import check_count, check_probability
from pointgraph.transforms.attributes import positions


def _move(data: Data, function: Callable[[Tensor], Tensor]) -> Data:
    """Apply a rotation or a reflection of `(N, D)` vectors to the points and to their normals."""
    pos = as_points("pos", positions(data))
    if "normal" in data:
        normal = as_points("normal", data.normal)
        if normal.shape[1] != pos.shape[1]:
            raise ValueError(f"`normal` must have {pos.shape[1]} columns, as `pos` has, got {tuple(normal.shape)}")
        data.normal = function(normal).view_as(data.normal)
    data.pos = function(pos).view_as(data.pos)
    return data


def _check_axis(axis: int) -> int:
    if check_count("axis", axis, -3) > 2:
        raise ValueError(f"`axis` must be 0, 1 or 2, got {axis}")
    return axis


class RandomRotate(BaseTransform):
    """PyG's transform, which here turns `data.normal` with `data.pos`. All clouds turn alike, about the origin.

    Args:
        degrees: The least and the largest angle, or one number for `(-degrees, degrees)`.
        axis: What to turn about. As in PyG the default is x: pass 2 to keep a scene upright. 2D points ignore it.

    Example:
        >>> data = Data(pos=torch.tensor([[0.0, 2.0, 5.0]]), normal=torch.tensor([[0.0, 1.0, 0.0]]))
        >>> RandomRotate((90, 90), axis=2)(data).normal.round().tolist()
        [[1.0, 0.0, 0.0]]
    """

    def __init__(self, degrees: float | Sequence[float], axis: int = 0) -> None:
        bounds = tuple(degrees) if isinstance(degrees, Sequence) else (degrees, degrees)
        if len(bounds) != 2 or not all(isinstance(bound, Real) and math.isfinite(bound) for bound in bounds):
            raise ValueError(f"`degrees` must be a finite number or a pair of them, got {degrees!r}")
        self.degrees = bounds if isinstance(degrees, Sequence) else (-abs(degrees), abs(degrees))
        self.axis = _check_axis(axis)

    def forward(self, data: Data) -> Data:
        angle = math.radians(random.uniform(*self.degrees))
        return _move(data, lambda vectors: self._rotate(vectors, math.cos(angle), math.sin(angle)))

    def _rotate(self, vectors: Tensor, cos: float, sin: float) -> Tensor:
        """Not a matmul, whose precision torch's settings may lower."""
        if vectors.shape[1] not in (2, 3):
            raise ValueError(f"`pos` must have shape (N, 2) or (N, 3), got {tuple(vectors.shape)}")
        first, second = (0, 1) if vectors.shape[1] == 2 else ((self.axis + 1) % 3, (self.axis + 2) % 3)
        rotated = vectors.clone()
        rotated[:, first] = cos * vectors[:, first] + sin * vectors[:, second]
        rotated[:, second] = cos * vectors[:, second] - sin * vectors[:, first]
        return rotated

    def __repr__(self) -> str:
        return f"RandomRotate({self.degrees}, axis={self.axis})"


class RandomFlip(BaseTransform):
    """PyG's transform, which here mirrors `data.normal` with `data.pos`. All clouds flip alike.

    Args:
        axis: The coordinate that changes its sign.
        p: The chance of a flip.
    """

    def __init__(self, axis: int, p: float = 0.5) -> None:
        self.axis, self.p = _check_axis(axis), check_probability("p", p)

    def forward(self, data: Data) -> Data:
        dims = as_points("pos", positions(data)).shape[1]
        if not -dims <= self.axis < dims:
            raise ValueError(f"`axis` is {self.axis}, but `pos` has only {dims} columns")
        return _move(data, self._flip) if random.random() < self.p else data

    def _flip(self, vectors: Tensor) -> Tensor:
        flipped = vectors.clone()
        flipped[:, self.axis] = -vectors[:, self.axis]
        return flipped

    def __repr__(self) -> str:
        return f"RandomFlip(axis={self.axis}, p={self.p})"
