"""Attention within groups: whole clouds, or windows cut from them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pointgraph.inputs.clouds import Clouds, Layout
from pointgraph.patterns.base import Pattern, copy_pair
from pointgraph.patterns.buckets import Buckets, PaddedGroups, pad_groups, plan_buckets
from pointgraph.patterns.graph import Graph, graph_between
from pointgraph.runtime.checks import INDEX_DTYPES, check_edge_count, describe
from pointgraph.runtime.devices import outside_inference_mode


class Groups(Pattern):
    """Each point attends to the points of its cloud that have its id: superpoints, instances or molecules.

    Args:
        ids: `(N,)` integers, or `(B, N)` for dense tokens. They may have any values, -1 too, in any order.
        batch: `(N,)` cloud ids. Points of different clouds are never in one group.

    Example:
        >>> Groups(torch.tensor([7, 3, 7, 7]), batch=torch.tensor([0, 0, 0, 1]))
        Groups(queries=4, keys=4, groups=3)
    """

    key_rows: Tensor | None = None
    """The row behind each of `keys`, if some rows are keys of two groups."""
    key_starts: Tensor | None = None
    """The same for kernels: the place among `queries` where each group's keys start. They end with its queries."""

    @outside_inference_mode
    def __init__(self, ids: Tensor, batch: Tensor | None = None) -> None:
        if isinstance(ids, Tensor) and ids.dim() == 2 and batch is None and not ids.is_sparse:
            clouds, ids = Clouds.uniform(ids.shape[0], ids.shape[1], ids.device), ids.flatten()
        else:
            clouds = Clouds(batch, check_ids("ids", ids).shape[0], ids.device)
        clouds.check(may_wait=True)
        clouds = clouds.copy_to(ids.device)
        self._prepare(clouds, clouds, None, Clouds.from_layout(layout_by_id(check_ids("ids", ids), clouds), len(ids)))

    def _prepare(self, query_clouds: Clouds, key_clouds: Clouds, mask: Tensor | None, windows: Clouds | None) -> None:
        super().__init__(query_clouds, key_clouds)
        self.mask, self.windows = mask, windows
        self.queries, self.keys = windows or query_clouds, windows or key_clouds
        self._buckets: Buckets | None = None

    @property
    def is_dense(self) -> bool:
        """Whether all groups are runs of one length."""
        return self.queries.shape is not None and self.keys.shape is not None

    @property
    def buckets(self) -> Buckets:
        """The groups, sorted into padded batches."""
        if self._buckets is None:
            self._buckets = plan_buckets(self.queries, self.keys)
        return self._buckets

    def _on_device(self, device: torch.device) -> "Groups":
        _ = self.queries.layout, self.keys.layout  # Read the ids now, so that no layer has to wait for the device.
        queries, keys = copy_pair(self.query_clouds, self.key_clouds, device)
        mask = None if self.mask is None else self.mask.to(device)
        groups = groups_between(queries, keys, mask, self.windows and self.windows.copy_to(queries.device))
        if self.key_rows is not None:
            groups.keys, groups.key_rows = self.keys.copy_to(queries.device), self.key_rows.to(device)
            groups.key_starts = None if self.key_starts is None else self.key_starts.to(device)
        return groups

    def tensors(self) -> dict[str, Tensor]:
        padded = pad_groups(self.queries, self.keys)
        if self.key_rows is not None:
            padded["key_rows"] = self.key_rows[padded["key_rows"]]
        return {**padded, "batch": self.query_clouds.batch.clone()}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> PaddedGroups:
        return PaddedGroups(tensors)

    def as_graph(self, bytes_per_edge: int) -> Graph:
        """An edge for each pair, ordered by query."""
        degrees = self.keys.sizes[self.queries.batch]
        check_edge_count(int(degrees.sum()), bytes_per_edge, degrees.device, "use smaller clouds or a neighbourhood")
        target = torch.repeat_interleave(degrees)
        shifts = self.keys.layout.ptr[self.queries.batch] - (degrees.cumsum(0) - degrees)
        source = self.keys.layout.rows_at(torch.arange(len(target), device=target.device) + shifts[target])
        source = source if self.key_rows is None else self.key_rows[source]
        return graph_between(torch.stack([source, target]), self.query_clouds, self.key_clouds)

    def _stays_within(self, query_batch: Tensor, key_batch: Tensor) -> Tensor:
        key_batch = key_batch if self.key_rows is None else key_batch[self.key_rows]
        owners = key_batch.new_zeros(self.keys.count).scatter(0, self.keys.batch, key_batch)
        return (owners[self.keys.batch] == key_batch).all() & (owners[self.queries.batch] == query_batch).all()

    def __repr__(self) -> str:
        count = self.keys.count if self.windows is None else int(self.windows.sizes.count_nonzero())
        return f"Groups(queries={self.queries.num_rows}, keys={self.key_clouds.num_rows}, groups={count})"


def groups_between(
    query_clouds: Clouds, key_clouds: Clouds, mask: Tensor | None = None, windows: Clouds | None = None
) -> Groups:
    """`Groups` over clouds that have been read already.

    Args:
        query_clouds: The queries' clouds.
        key_clouds: The keys' clouds, as many.
        mask: Added to the logits; 4-D, in the padded layout.
        windows: The groups, if they are smaller than the clouds. Some may be empty.
    """
    groups = Groups.__new__(Groups)
    groups._prepare(query_clouds, key_clouds, mask, windows)
    return groups


def check_ids(name: str, ids: object) -> Tensor:
    """Return `ids`, which must be a vector of integers."""
    if not isinstance(ids, Tensor) or ids.dtype not in INDEX_DTYPES or ids.dim() != 1 or ids.is_sparse:
        raise TypeError(f"`{name}` must be an int64 or int32 tensor with an id for each point, got {describe(ids)}")
    return ids


def layout_by_id(ids: Tensor, clouds: Clouds) -> Layout:
    """The rows, grouped by cloud and id."""
    order = ids.argsort(stable=True)
    order = order[clouds.batch[order].argsort(stable=True)]
    changes = (ids[order].diff() != 0) | (clouds.batch[order].diff() != 0)
    ptr = torch.cat([order.new_zeros(1), changes.nonzero()[:, 0] + 1, order.new_full((1,), len(ids))])
    return Layout(ptr, order)


def patches_along(order: Tensor, clouds: Clouds, size: int) -> Groups:
    """Runs of `size` rows of `order`, which is sorted by cloud. A cloud's last run attends to its last `size` rows."""
    ptr, places = clouds.layout.ptr, torch.arange(order.shape[0], device=order.device)
    owners = clouds.batch[order]
    firsts = ((places - ptr[owners]) % size == 0).nonzero()[:, 0]
    layout = Layout(torch.cat([firsts, ptr[-1:]]), order)
    groups = groups_between(clouds, clouds, windows=Clouds.from_layout(layout, order.shape[0]))
    groups.key_starts = layout.ptr[1:] - clouds.sizes[owners[firsts]].clamp(max=size)
    groups.keys, groups.key_rows = list_keys(layout, groups.key_starts)
    return groups


def list_keys(layout: Layout, key_starts: Tensor) -> tuple[Clouds, Tensor]:
    """Each group's keys, borrowed ones too, as runs of their own; and the row behind each."""
    lengths = layout.ptr[1:] - key_starts
    key_ptr, group = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), torch.repeat_interleave(lengths)
    places = torch.arange(group.shape[0], device=group.device) + (layout.ptr - key_ptr)[group + 1]
    return Clouds.from_layout(Layout(key_ptr, None), group.shape[0]), layout.rows_at(places)
