"""Which cloud each row belongs to."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.kernels.operands import Layout
from pointgraph.runtime.checks import INDEX_DTYPES, check_count, check_device, describe, require
from pointgraph.runtime.devices import outside_inference_mode
from pointgraph.runtime.modes import has_values, is_transformed, is_watched
from pointgraph.runtime.operators import index_operator, unknown_size

MAX_CLOUDS = 2**26
"""Cloud ids stay below this, because skipped ids count as empty clouds."""


class _Summary(NamedTuple):
    """What else an accelerator is asked about the ids while the count is read, since each read is a wait."""

    is_sorted: bool
    longest: int | None
    """Rows in the largest cloud, if the ids are sorted and no cloud is empty."""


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

    _summary: _Summary | None = None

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
        elif count is not None and count != 1:
            if num_rows:
                raise ValueError(f"there are {count} clouds, but `{name}` is missing")
            batch = torch.empty(0, dtype=torch.long, device=device)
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

    @staticmethod
    def from_layout(layout: Layout, num_rows: int) -> "Clouds":
        """The clouds that a trusted `layout` describes."""
        if layout.order is None and layout.ptr.shape[0] == 2:
            return Clouds(None, num_rows, layout.ptr.device)
        batch = torch.repeat_interleave(layout.ptr.diff(), output_size=num_rows)
        if layout.order is not None:
            batch = torch.empty_like(batch).scatter_(0, layout.order, batch)
        clouds = Clouds(batch, num_rows, batch.device)
        clouds._count, clouds._layout = layout.ptr.shape[0] - 1, layout
        return clouds

    def copy_to(self, device: torch.device) -> "Clouds":
        """A copy that later changes to the caller's `batch` cannot reach."""
        clouds = Clouds(None, self.num_rows, device, name=self.name)
        clouds.shape, clouds.is_single, clouds._count = self.shape, self.is_single, self._count
        clouds._stated_count, clouds._summary = self._stated_count, self._summary
        if self._layout is not None and self._batch is not None:  # Nothing changes these in place.
            clouds._layout = Layout(
                self._layout.ptr.to(device), None if self._layout.order is None else self._layout.order.to(device)
            )
        clouds._batch = None if self._batch is None else self._batch.to(device, copy=True)
        return clouds

    def check(self, may_wait: bool) -> None:
        """Check the ids now. Unless the caller `may_wait` for an accelerator, a failure there shows up later."""
        if self.count_if_known(may_wait) is None:
            require((self.batch >= 0).all(), f"`{self.name}` must not be negative")

    def count_if_known(self, may_wait: bool) -> int | None:
        """`count`, unless reading it would break a compiled graph or wait for an accelerator unasked."""
        if self._batch is None or ((may_wait or self._batch.is_cpu) and has_values(self._batch)):
            return self.count
        return self._stated_count if self._count is None else self._count

    @property
    def knows_count(self) -> bool:
        """Whether the input's form fixes `count`, so that no empty cloud can follow the last id."""
        return self.shape is not None or self._stated_count is not None

    @property
    def stated_count(self) -> int | None:
        """`count`, if the caller gave it beside the ids."""
        return self._stated_count

    def count_on_device(self) -> Tensor:
        """`count` as a scalar tensor."""
        if (count := self.count_if_known(may_wait=False)) is not None:
            return torch.full((), count, device=self.device)
        return torch.nn.functional.pad(self.batch + 1, (0, 1)).max()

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
        if self._count is None and not has_values(self.batch):
            return self.layout.ptr.shape[0] - 1 if self._stated_count is None else self._stated_count
        if self._count is None:
            self._count = self._read_count()
        return self._count

    def _read_count(self) -> int:
        ids, rest = self.batch.contiguous(), []
        if ids.is_cpu or self.num_rows < 2:
            lowest, highest = map(int, ids.aminmax()) if self.num_rows else (0, -1)
        else:
            runs = torch.searchsorted(ids, ids, right=True) - torch.searchsorted(ids, ids)
            lowest, highest, *rest = torch.stack([*ids.aminmax(), *ids.diff().aminmax(), runs.max()]).tolist()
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
        if rest:
            least_step, most_step, longest = rest
            is_filled = least_step >= 0 and most_step <= 1 and (lowest, highest) == (0, count - 1)
            self._summary = _Summary(least_step >= 0, longest if is_filled else None)
        return count

    @property
    def layout(self) -> Layout:
        """Where each cloud lies once the rows are sorted."""
        if self._layout is not None:
            return self._layout
        if self.shape is not None and self.device.type == "cpu" and not is_watched() and not is_transformed():
            return _runs(*self.shape)
        if self._batch is not None and not has_values(self._batch):  # Not kept: the pattern may outlive the trace.
            return Layout(*sort_clouds(self._batch, self._stated_count, self.name))
        layout = self._sort()
        self._layout = layout if has_values(layout.ptr) else None
        return layout

    @outside_inference_mode
    def _sort(self) -> Layout:
        bounds = torch.arange(self.count + 1, device=self.device)
        if self.shape is not None:
            return Layout(bounds * self.shape[1], None)
        is_sorted = (self.batch.diff() >= 0).all() if self._summary is None else self._summary.is_sorted
        ids, order = (self.batch, None) if is_sorted else self.batch.sort(stable=True)
        return Layout(torch.searchsorted(ids.contiguous(), bounds), order)

    @property
    def sizes(self) -> Tensor:
        """`(B,)` rows in each cloud."""
        return self.layout.ptr.diff()

    @property
    def longest(self) -> int:
        """Rows in the largest cloud."""
        if self.shape is not None:
            return self.shape[1]
        return self.longest_if_filled or (int(self.sizes.max()) if self.count else 0)

    @property
    def longest_if_filled(self) -> int | None:
        """`longest`, if that takes no wait, the rows are sorted and no cloud is empty."""
        if self.shape is not None:
            return self.shape[1] if self.num_rows else None
        return None if self._summary is None else self._summary.longest

    @property
    def ranks(self) -> Tensor:
        """`(N,)` place of each row within its cloud, which is its column in the padded layout."""
        ptr, order = self.layout
        places = torch.arange(self.num_rows, device=self.device)
        if order is not None:
            places = torch.empty_like(order).scatter_(0, order, places)
        return places - ptr[self.batch]

    def with_count(self, count: int) -> "Clouds":
        """The same clouds, followed by empty ones up to `count`."""
        return self if count == self.count else Clouds(self.batch, self.num_rows, self.device, count, self.name)

    def select(self, rows: Tensor) -> "Clouds":
        """The same clouds, holding only the indexed `rows`."""
        if self.is_single:
            return Clouds(None, rows.shape[0], self.device)
        return Clouds(self.batch[rows], rows.shape[0], self.device, self.count_if_known(may_wait=True), self.name)


@lru_cache(maxsize=64)
@outside_inference_mode
def _runs(count: int, length: int) -> Layout:
    """The layout of dense input on the CPU, which would otherwise take a twentieth of a small layer's time."""
    return Layout(torch.arange(count + 1, device="cpu") * length, None)


def _fake_layout(batch: Tensor, count: int | None, name: str) -> list[Tensor]:
    return [batch.new_empty(unknown_size(minimum=1) if count is None else count + 1), batch.new_empty(batch.shape)]


@index_operator(_fake_layout)
def sort_clouds(batch: Tensor, count: int | None, name: str) -> list[Tensor]:
    """`Clouds.layout` for a traced call, which cannot know whether the rows are sorted."""
    layout = Clouds(batch, len(batch), batch.device, count, name).layout
    return [layout.ptr, layout.rows_at(torch.arange(len(batch), device=batch.device))]
