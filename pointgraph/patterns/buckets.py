"""Sorting groups of uneven size into padded batches that waste little."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.patterns.base import Pattern
from pointgraph.runtime.devices import outside_inference_mode

_CLASSES_PER_OCTAVE = 4  # Sizes in one batch differ by at most 19%...
_SIZE_SLACK = 16  # ...of the size plus this, since a call costs more than padding tiny groups.


class Bucket(NamedTuple):
    """Groups of similar size."""

    groups: Tensor
    """`(b,)` their ids."""
    query_padding: Tensor
    """`(b, T)` bool."""
    key_padding: Tensor
    """`(b, S)` bool."""
    pads_keys: bool


class Buckets(NamedTuple):
    """All batches, and how rows enter and leave them. Padding repeats a row of its own group, so nothing leaks."""

    buckets: list[Bucket]
    query_rows: Tensor
    """The row in each query slot, batch after batch."""
    key_rows: Tensor
    slots: Tensor
    """`(N,)` each query's slot, or one past the last for a query whose group has no keys."""
    longest: tuple[int, int]
    """Most queries, and most keys, in a group."""


def _pad(clouds: Clouds, groups: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The rows of `groups`, padded to `length` and flattened, and where the padding is."""
    ptr = clouds.layout.ptr
    places, last = ptr[groups, None] + torch.arange(length, device=ptr.device), ptr[groups + 1, None] - 1
    return clouds.layout.rows_at(places.minimum(last).flatten()), places > last


@outside_inference_mode
def plan_buckets(queries: Clouds, keys: Clouds) -> Buckets:
    """Batch the groups that have both queries and keys."""
    sizes = torch.stack([queries.sizes, keys.sizes], dim=1).cpu()
    classes = ((sizes + _SIZE_SLACK).log2() * _CLASSES_PER_OCTAVE).long()
    classes = (classes[:, 0] * 1024 + classes[:, 1]).masked_fill((sizes == 0).any(1), 0)
    nothing = torch.empty(0, dtype=torch.long, device=queries.device)
    buckets, query_rows, key_rows, padding = [], [nothing], [nothing], [nothing.bool()]
    for size_class in classes[classes > 0].unique().tolist():
        members = (classes == size_class).nonzero()[:, 0]
        shortest, longest = (extreme.tolist() for extreme in sizes[members].aminmax(dim=0))
        groups = members.to(queries.device)
        (query_part, query_padding), (key_part, key_padding) = map(_pad, (queries, keys), (groups, groups), longest)
        buckets.append(Bucket(groups, query_padding, key_padding, shortest[1] < longest[1]))
        query_rows.append(query_part)
        key_rows.append(key_part)
        padding.append(query_padding.flatten())
    all_query_rows, real_slots = torch.cat(query_rows), (~torch.cat(padding)).nonzero()[:, 0]
    slots = nothing.new_full((queries.num_rows,), len(all_query_rows))
    slots[all_query_rows[real_slots]] = real_slots
    return Buckets(buckets, all_query_rows, torch.cat(key_rows), slots, (queries.longest, keys.longest))


def pad_groups(queries: Clouds, keys: Clouds) -> dict[str, Tensor]:
    """All groups that have queries, as one batch. Each of them has keys too."""
    is_used = queries.sizes > 0
    groups, length = is_used.nonzero()[:, 0], queries.longest
    query_rows, query_padding = _pad(queries, groups, length)
    key_rows, key_padding = _pad(keys, groups, keys.longest)
    return {
        "query_rows": query_rows.view_as(query_padding),
        "key_rows": key_rows.view_as(key_padding),
        "key_padding": key_padding,
        "slots": (is_used.cumsum(0) - 1)[queries.batch] * length + queries.ranks,
    }


class PaddedGroups(Pattern):
    """Groups as `pad_groups` gives them, which standard operators can serve."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        clouds = Clouds(batch := tensors["batch"], batch.shape[0], batch.device)
        super().__init__(clouds, clouds)
        self._tensors = dict(tensors)

    def _on_device(self, device: torch.device) -> "PaddedGroups":
        return PaddedGroups({name: tensor.to(device) for name, tensor in self._tensors.items()})

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "PaddedGroups":
        return PaddedGroups(tensors)

    def _stays_within(self, query_batch: Tensor, key_batch: Tensor) -> Tensor:
        return (query_batch[self._tensors["query_rows"][:, :1]] == key_batch[self._tensors["key_rows"]]).all()
