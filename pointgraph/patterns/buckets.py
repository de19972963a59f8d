"""Sorting groups of uneven size into padded batches that waste little."""

from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.clouds import Clouds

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
