"""Arguments that come as `(source, target)` pairs."""

from dataclasses import replace
from typing import TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from pointgraph.inputs.tokens import Tokens, has_attributes
from pointgraph.runtime.modes import is_exporting

Side = TypeVar("Side")
Pair: TypeAlias = tuple[Side, Side]


def is_pair(value: object) -> bool:
    """Whether `value` lists sides. What pooling returns is a tuple too, but one side."""
    return isinstance(value, (tuple, list)) and not has_attributes(value)


def both(name: str, value: Side | Pair[Side]) -> Pair[Side]:
    """The source's and the target's. As in PyG, one value serves for both."""
    if not is_pair(value):
        return cast("Pair[Side]", (value, value))
    sides = cast("Pair[Side]", value)
    if len(sides) != 2:
        raise ValueError(f"`{name}` must be a (source, target) pair, got {len(sides)} values")
    return sides[0], sides[1]


def padding_pair(mask: Tensor | Pair[Tensor | None] | None) -> Pair[Tensor | None]:
    """The key padding masks. One alone is the sources', which are the keys."""
    return both("key_padding_mask", mask) if is_pair(mask) else (cast("Tensor | None", mask), None)


@torch.compiler.disable
def _match_on_values(sources: Tokens, targets: Tokens) -> Pair[Tokens]:
    return _match(sources, targets, (sources.clouds.count, targets.clouds.count))


def match_clouds(sources: Tokens, targets: Tokens) -> Pair[Tokens]:
    """Both sides with as many clouds. Ids alone cannot tell of empty clouds at the end, so that side gains them."""
    counts = sources.clouds.count_if_known(may_wait=True), targets.clouds.count_if_known(may_wait=True)
    if counts[0] is not None and counts[1] is not None:
        return _match(sources, targets, (counts[0], counts[1]))
    return (sources, targets) if is_exporting() else _match_on_values(sources, targets)


def _match(sources: Tokens, targets: Tokens, counts: Pair[int]) -> Pair[Tokens]:
    if counts[0] == counts[1]:
        return sources, targets
    if (sources if counts[0] < counts[1] else targets).clouds.knows_count:
        raise ValueError(
            f"the sources hold {counts[0]} clouds and the targets {counts[1]}, but they must agree; "
            "pass `batch=(source_batch, target_batch)` with (N, C) tensors"
        )
    matched = [replace(side, clouds=side.clouds.with_count(max(counts))) for side in (sources, targets)]
    return matched[0], matched[1]
