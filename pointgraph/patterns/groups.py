"""Attention within groups: whole clouds, or windows cut from them."""

import torch
from torch import Tensor

from pointgraph.checks import check_edge_count
from pointgraph.clouds import Clouds
from pointgraph.patterns.base import Pattern, copy_pair
from pointgraph.patterns.buckets import Buckets, plan_buckets
from pointgraph.patterns.graph import Graph, graph_between


class Groups(Pattern):
    """Every query attends to every key of its group.

    Args:
        query_clouds: The queries' clouds.
        key_clouds: The keys' clouds, as many.
        mask: Added to the logits; 4-D, in the padded layout.
        windows: The groups, if they are smaller than the clouds. Some may be empty.
    """

    def __init__(
        self, query_clouds: Clouds, key_clouds: Clouds, mask: Tensor | None = None, windows: Clouds | None = None
    ) -> None:
        super().__init__(query_clouds, key_clouds)
        self.mask, self.windows = mask, windows
        self.queries, self.keys = windows or query_clouds, windows or key_clouds
        self.is_dense = self.queries.shape is not None and self.keys.shape is not None
        self._buckets: Buckets | None = None

    @property
    def buckets(self) -> Buckets:
        """The groups, sorted into padded batches."""
        if self._buckets is None:
            with torch.inference_mode(False):  # A later call may need to save these for backward.
                self._buckets = plan_buckets(self.queries, self.keys)
        return self._buckets

    def to(self, device: torch.device | str) -> "Groups":
        _ = self.queries.layout, self.keys.layout  # Read the ids now, so that no layer has to wait for the device.
        queries, keys = copy_pair(self.query_clouds, self.key_clouds, device)
        mask = None if self.mask is None else self.mask.to(device)
        return Groups(queries, keys, mask, self.windows and self.windows.copy_to(queries.device))

    def as_graph(self, bytes_per_edge: int) -> Graph:
        """An edge for each pair, ordered by query."""
        degrees = self.keys.sizes[self.queries.batch]
        check_edge_count(int(degrees.sum()), bytes_per_edge, degrees.device, "use smaller clouds or a neighbourhood")
        target = torch.repeat_interleave(degrees)
        shifts = self.keys.layout.ptr[self.queries.batch] - (degrees.cumsum(0) - degrees)
        source = self.keys.layout.rows_at(torch.arange(len(target), device=target.device) + shifts[target])
        return graph_between(torch.stack([source, target]), self.query_clouds, self.key_clouds)

    def _stays_within(self, query_batch: Tensor, key_batch: Tensor) -> Tensor:
        owners = key_batch.new_zeros(self.keys.count).scatter(0, self.keys.batch, key_batch)
        return (owners[self.keys.batch] == key_batch).all() & (owners[self.queries.batch] == query_batch).all()

    def __repr__(self) -> str:
        count = self.keys.count if self.windows is None else int(self.windows.sizes.count_nonzero())
        return f"Groups(queries={self.queries.num_rows}, keys={self.keys.num_rows}, groups={count})"
