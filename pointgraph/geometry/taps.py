"""Which voxel lies under each tap of a convolution."""

import copy
import math
from collections.abc import Mapping, Sequence
from types import ModuleType

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.geometry.points import cloud_extremes
from pointgraph.inputs.clouds import MAX_CLOUDS, Clouds
from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.memory import empty
from pointgraph.runtime.checks import MAX_INDEX, check_count, check_dense_size, describe
from pointgraph.runtime.devices import Movable, outside_inference_mode
from pointgraph.runtime.modes import has_values, is_exporting
from pointgraph.runtime.operators import index_operator

_CELL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MAX_KEY = 2**62


def check_kernel_size(kernel_size: int) -> int:
    """Return `kernel_size`, which must be a positive odd integer."""
    if (size := check_count("kernel_size", kernel_size)) % 2 == 0:
        raise ValueError(f"`kernel_size` must be odd, so that a voxel is at the kernel's centre, got {size}")
    return size


class Taps(Movable):
    """Each voxel's neighbours under a kernel, found once for any number of `VoxelConv` layers.

    It has no weights, so it can be built in a `DataLoader` worker. Using it never waits for the device.

    Args:
        cells: `(N, 3)` integers of any sign, in any order. A cell that occurs twice in one cloud is an error.
        batch: `(N,)` cloud ids, in any order.
        kernel_size: The kernel's side, which is odd.

    Example:
        >>> Taps(torch.tensor([[0, 0, 0], [0, 0, 1], [-5, 2, 9]]))
        Taps(voxels=3, kernel_size=3)
    """

    _schedule: Sequence[Tensor] = ()
    """The order and the tiles in which a GPU's kernel takes the rows."""

    @outside_inference_mode
    def __init__(self, cells: Tensor, batch: Tensor | None = None, kernel_size: int = 3) -> None:
        if not isinstance(cells, Tensor) or cells.dtype not in _CELL_DTYPES or cells.layout != torch.strided:
            raise TypeError(
                f"`cells` must be a tensor of integers, such as `(pos / voxel_size).floor().long()`, "
                f"got {describe(cells)}"
            )
        if cells.dim() != 2 or cells.shape[1] != 3:
            raise ValueError(
                f"`cells` must have shape (N, 3), got {tuple(cells.shape)}; pass several clouds with `batch`"
            )
        clouds = Clouds(batch, cells.shape[0], cells.device)
        self._kernel_size = check_kernel_size(kernel_size)
        ids = None if clouds.is_single else clouds.batch
        wants_schedule = _scheduler(cells) is not None and not is_exporting()
        # Kernels trust the table: never hand it out.
        self._table, *self._schedule = find_taps(cells, ids, self._kernel_size, wants_schedule)
        self._is_trusted = True

    @property
    def kernel_size(self) -> int:
        """The kernel's side."""
        return self._kernel_size

    @property
    def num_voxels(self) -> int:
        """Number of voxels."""
        return self._table.shape[1]

    def _on_device(self, device: torch.device) -> "Taps":
        if device == self._table.device and self._schedule:
            return self
        moved = copy.copy(self)
        moved._table = self._table.to(device)
        if self._is_trusted and has_values(moved._table) and (kernel := _scheduler(moved._table)):
            moved._schedule = [*kernel.make_schedule(moved._table)]
        return moved

    def tensors(self) -> dict[str, Tensor]:
        """The inputs of an exported model: `"table"`, `(N, kernel_size ** 3)`, is the row under each tap, or -1."""
        return {"table": self._table.t().clone(memory_format=torch.contiguous_format)}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Taps":
        """For export: taps of this size from the `tensors` of any others. They are unchecked, so no kernel runs."""
        table, count = tensors["table"], self._kernel_size**3
        if not isinstance(table, Tensor) or table.dtype != torch.int32 or table.dim() != 2 or table.shape[1] != count:
            raise ValueError(f"`table` must be an int32 tensor of shape (N, {count}), got {describe(table)}")
        taps = Taps.__new__(Taps)
        taps._kernel_size, taps._table, taps._is_trusted = self._kernel_size, table.t(), False
        return taps

    def __getstate__(self) -> dict[str, object]:
        """A schedule suits only the kernel that made it, so none is saved."""
        return vars(self) | {"_schedule": ()}

    def __repr__(self) -> str:
        return f"Taps(voxels={self.num_voxels}, kernel_size={self.kernel_size})"


def _scheduler(like: Tensor, even_if_disabled: bool = False) -> ModuleType | None:
    """The convolution kernel for the device of `like`, if it takes its rows in an order of its own."""
    kernel = kernels.find(kernels.convolution, like, even_if_disabled)
    return kernel if hasattr(kernel, "make_schedule") else None


def _fake_taps(cells: Tensor, batch: Tensor | None, size: int, wants_schedule: bool) -> list[Tensor]:
    table = cells.new_empty((size**3, cells.shape[0]), dtype=torch.int32)
    kernel = _scheduler(cells, even_if_disabled=True) if wants_schedule else None
    return [table, *kernel.empty_schedule(table)] if kernel else [table]


@index_operator(_fake_taps)
def find_taps(cells: Tensor, batch: Tensor | None, size: int, wants_schedule: bool) -> list[Tensor]:
    """The kernel map, and then the tensors of its schedule."""
    table = _find_table(cells, batch, size)
    kernel = _scheduler(cells, even_if_disabled=True) if wants_schedule else None
    return [table, *kernel.make_schedule(table)] if kernel else [table]


def _find_table(cells: Tensor, batch: Tensor | None, size: int) -> Tensor:
    """`(size ** 3, N)` int32: the row under each tap of each voxel, or -1. Among the taps, z varies fastest."""
    count = len(cells)
    if count >= MAX_INDEX:
        raise ValueError(f"`cells` holds {count:,} voxels, past the limit of {MAX_INDEX - 1:,}")
    fix = "use a smaller `kernel_size` or fewer voxels"
    num_bytes = (8 if cells.is_cuda else 4) * size**3 * count  # A GPU keeps a sorted copy too.
    check_dense_size(f"{size**3:,} taps for each of {count:,} voxels", num_bytes, cells.device, fix)
    table = empty((size**3, count), cells, torch.int32)
    if not count or cells.is_meta:
        return table
    keys, x_step, y_step = _number_cells(cells.long(), Clouds(batch, count, cells.device), size // 2)
    keys, order = keys.sort(stable=True)
    _refuse_repeats(keys, order, cells)
    if kernel := kernels.find(kernels.convolution, cells):
        try:
            kernel.fill_table(table, keys, order, x_step, y_step, size)
            return table
        except KernelError as error:
            error.warn()
    _fill_table(table, keys, order, x_step, y_step, size)
    return table


def _number_cells(cells: Tensor, clouds: Clouds, reach: int) -> tuple[Tensor, int, int]:
    """A key for each voxel, and what a step along x and along y adds to it. One along z adds 1.

    Each axis ends in `reach` empty cells, so that no tap wraps around to another line or cloud.
    """
    axes = torch.stack([clouds.batch, *cells.unbind(1)])
    lows, extents = _bounds(axes, clouds, reach)
    if math.prod(extents) >= _MAX_KEY:
        local = cells - cloud_extremes(cells, clouds, "amin")
        axes = torch.stack([clouds.batch, *[_close_gaps(column, reach) for column in local.unbind(1)]])
        lows, extents = _bounds(axes, clouds, reach)
    if math.prod(extents) >= _MAX_KEY:
        raise ValueError("`cells` span over 2**62 voxels, even without the empty slabs between them; use larger voxels")
    keys = axes[0]
    for axis in 1, 2, 3:
        keys = axes[axis].sub_(lows[axis]).add_(keys, alpha=extents[axis])
    return keys, extents[2] * extents[3], extents[3]


def _bounds(axes: Tensor, clouds: Clouds, reach: int) -> tuple[list[int], list[int]]:
    """The lowest value and the extent of the cloud ids, x, y and z, read and checked in one wait."""
    lows, highs = torch.stack([axes.amin(1), axes.amax(1)]).tolist()
    if lows[0] < 0 or highs[0] >= MAX_CLOUDS:
        clouds.check(may_wait=True)
    if min(lows) <= -_MAX_KEY or max(highs) >= _MAX_KEY:
        raise ValueError("`cells` must lie between -2**62 and 2**62; were they made from NaN or infinite coordinates?")
    return lows, [highs[0] + 1, *[high - low + 1 + reach for low, high in zip(lows[1:], highs[1:], strict=True)]]


def _close_gaps(column: Tensor, reach: int) -> Tensor:
    """Shrink each gap that no tap can cross to the least such gap."""
    values, order = column.sort()
    closed = values.diff(prepend=values[:1]).clamp_(max=reach + 1).cumsum(0)
    return torch.empty_like(closed).scatter_(0, order, closed)


def _refuse_repeats(keys: Tensor, order: Tensor, cells: Tensor) -> None:
    is_repeat = keys[1:] == keys[:-1]
    if is_repeat.any():
        places = is_repeat.nonzero()[:, 0]
        first, second = order[places[0] :][:2].tolist()
        raise ValueError(
            f"`cells` must be unique within a cloud, but {len(places)} of {len(cells)} rows repeat another: rows "
            f"{first} and {second} are both {tuple(cells[first].tolist())}; keep one point for each voxel, and pass "
            "`batch` if there are several clouds"
        )


def _fill_table(table: Tensor, keys: Tensor, order: Tensor, x_step: int, y_step: int, size: int) -> None:
    """The taps of one line along z have consecutive keys, so one search of the sorted `keys` finds them all."""
    reach, rows = size // 2, order.int()
    for line in range(size * size):
        wanted = keys + ((line // size - reach) * x_step + (line % size - reach) * y_step - reach)
        places = torch.searchsorted(keys, wanted)
        for step in range(size):
            places.clamp_(max=len(keys) - 1)
            is_found = keys[places] == wanted + step
            table[line * size + step].scatter_(0, order, torch.where(is_found, rows[places], -1))
            places += is_found
