"""Which cloud each row belongs to."""

from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.checks import INDEX_DTYPES, check_count, check_device, describe

MAX_CLOUDS = 2**26
"""Cloud ids stay below this, because skipped ids count as empty clouds."""


class Layout(NamedTuple):
    """Rows after a stable sort by cloud."""

    ptr: Tensor
    """`(B + 1,)` int64: cloud `b` fills places `ptr[b]` to `ptr[b + 1]`."""
    order: Tensor | None
    """`(N,)` int64: the row at each place, or `None` if the rows are sorted already."""


class Clouds:
    """A partition of `num_rows` rows into clouds.

    Building one checks shapes only. The ids' values are read, and checked, when `count` or `layout` first needs them,
    so a call that needs neither never waits for the device.

    Args:
        batch: Cloud id of each row, in any order, or `None` for one cloud.
        num_rows: Number of rows.
        device: Device of the rows.
        count: Number of clouds, if the caller knows of trailing empty ones.
        name: What the caller calls `batch`, for error messages.
    """

    def __init__(
        self, batch: Tensor | None, num_rows: int, device: torch.device, count: int | None = None, name: str = "batch"
    ) -> None:
        if batch is not None:
            if not isinstance(batch, Tensor) or batch.dtype not in INDEX_DTYPES:
                raise TypeError(f"`{name}` must be an int64 or int32 tensor of cloud ids, got {describe(batch)}")
            if batch.dim() != 1 or batch.shape[0] != num_rows:
                raise ValueError(f"`{name}` must have shape ({num_rows},), one id a point, got {tuple(batch.shape)}")
            check_device(name, batch, device)
            batch = batch.long()
        self.num_rows = num_rows
        self.device = device
        self.name = name
        self.shape: tuple[int, int] | None = (1, num_rows) if batch is None else None
        """`(B, N)` if every cloud is known to be a run of N rows."""
        self.is_single = batch is None
        """Whether the caller named no clouds at all."""
        self._batch = batch
        self._stated_count = None if count is None else check_count("batch_size", count, 0)
        self._count: int | None = None
        self._layout: Layout | None = None

    @staticmethod
    def uniform(count: int, length: int, device: torch.device) -> "Clouds":
        """`count` clouds of `length` consecutive rows each."""
        clouds = Clouds(None, count * length, device)
        clouds.shape, clouds.is_single = (count, length), False
        return clouds

    @property
    def batch(self) -> Tensor:
        """`(N,)` int64 cloud ids."""
        if self._batch is not None:
            return self._batch
        assert self.shape is not None
        return torch.arange(self.shape[0], device=self.device)[:, None].expand(self.shape).reshape(-1)

    @property
    def count(self) -> int:
        """Number of clouds, empty ones included."""
        if self.shape is not None:
            return self.shape[0]
        if self._count is None:
            self._count = self._read_count()
        return self._count

    def _read_count(self) -> int:
        lowest, highest = torch.stack(self.batch.aminmax()).tolist() if self.num_rows else (0, -1)
        count = highest + 1 if self._stated_count is None else self._stated_count
        if lowest < 0:
            raise ValueError(f"`{self.name}` must not be negative, got cloud id {lowest}")
        if highest >= count:
            raise ValueError(f"`{self.name}` holds cloud id {highest}, but there are only {count} clouds")
        if count > MAX_CLOUDS:
            raise ValueError(
                f"`{self.name}` implies {count:,} clouds, past the limit of {MAX_CLOUDS:,}; "
                f"renumber the ids with `{self.name}.unique(return_inverse=True)[1]`"
            )
        return count

    @property
    def layout(self) -> Layout:
        """Where each cloud lies once the rows are sorted."""
        if self._layout is None:
            bounds = torch.arange(self.count + 1, device=self.device)
            if self.shape is not None:
                self._layout = Layout(bounds * self.shape[1], None)
            else:
                ids, order = (self.batch, None) if (self.batch.diff() >= 0).all() else self.batch.sort(stable=True)
                self._layout = Layout(torch.searchsorted(ids.contiguous(), bounds), order)
        return self._layout

    @property
    def sizes(self) -> Tensor:
        """`(B,)` rows in each cloud."""
        return self.layout.ptr.diff()

    @property
    def longest(self) -> int:
        """Rows in the largest cloud."""
        if self.shape is not None:
            return self.shape[1]
        return int(self.sizes.max()) if self.count else 0

    @property
    def ranks(self) -> Tensor:
        """`(N,)` place of each row within its cloud, which is its column in the padded layout."""
        ptr, order = self.layout
        places = torch.arange(self.num_rows, device=self.device)
        if order is not None:
            places = torch.empty_like(order).scatter_(0, order, places)
        return places - ptr[self.batch]

    def select(self, rows: Tensor) -> "Clouds":
        """The same clouds, holding only the indexed `rows`."""
        return Clouds(self.batch[rows], rows.shape[0], self.device, self.count, self.name)
