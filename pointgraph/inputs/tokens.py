"""The input forms: dense, ragged and `Data`, read as `(N, C)` rows and given back as they came."""

import copy
from dataclasses import dataclass
from typing import Protocol, Self, TypeAlias, TypedDict, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.nn import Linear

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.sharing import shared
from pointgraph.runtime.checks import check_device, check_float_tensor, describe
from pointgraph.runtime.modes import autocast_dtype


class NamedPoints(Protocol):
    """What pooling returns: a named tuple with `x`, `pos` and `batch`."""

    @property
    def x(self) -> Tensor: ...


class KnowsCloudCount:
    """For a named tuple of points: the number of clouds, since its `batch` cannot tell of empty ones at the end.

    It is an attribute and not a field, so that the tuple holds only tensors.
    """

    num_clouds: int | None = None

    def with_count(self, num_clouds: int | None) -> Self:
        """Return this tuple, which now knows its number of clouds."""
        if num_clouds is not None:
            self.num_clouds = num_clouds
        return self

    def _replace(self, **fields: Tensor) -> Self:
        return super()._replace(**fields).with_count(None if "batch" in fields else self.num_clouds)  # type: ignore[misc]


Points: TypeAlias = Tensor | Data | Batch | NamedPoints
Input = TypeVar("Input", bound=Points)
"""Layers return the form that they were given."""
Given = TypeVar("Given")


def has_attributes(x: object) -> bool:
    """Whether `x` carries its features, coordinates and cloud ids as attributes."""
    return not isinstance(x, Tensor) and (isinstance(x, Data) or (isinstance(x, tuple) and hasattr(x, "x")))


def cloud_count(x: object) -> int | None:
    """The number of clouds, if `x` carries it."""
    return x.num_graphs if isinstance(x, Batch) else x.num_clouds if isinstance(x, KnowsCloudCount) else None


def features(x: Points) -> Tensor:
    """The tensor of features in `x`."""
    return x if isinstance(x, Tensor) else x.x


@dataclass(eq=False)
class Tokens:
    """How an input maps onto rows. Row `b * N + i` is token `i` of dense sample `b`."""

    clouds: Clouds
    dense_shape: tuple[int, int] | None
    """`(B, N)` for dense input."""
    batch_first: bool
    padding: Tensor | None
    """`(N,)` bool: rows that are only padding."""
    key_bias: Tensor | None
    """`(N,)` what the key padding mask adds to each row's logits as a key."""

    def rows(self, x: Points) -> Tensor:
        """The `(N, C)` rows of `x`, which has the form that was read."""
        rows = x if isinstance(x, Tensor) else x.x
        rows = rows if self.dense_shape is None else self._flatten(rows)
        return rows if self.padding is None else self._defuse(rows, self.padding)

    def restore(self, rows: Tensor, like: Input) -> Input:
        """`rows` in the form of the input `like`."""
        if self.dense_shape is not None:
            rows = rows.reshape(*self.dense_shape, rows.shape[1])
            rows = rows if self.batch_first else rows.transpose(0, 1).contiguous()
        if isinstance(like, Data):
            data = copy.copy(like)
            data.x = rows
            return data
        return rows if isinstance(like, Tensor) else like._replace(x=rows)  # type: ignore[return-value, union-attr]

    def embedding(self, name: str, value: Tensor | None, channels: int) -> Tensor | None:
        """The rows of a positional embedding, which is shaped like the tokens or broadcasts to them."""
        if value is None:
            return None
        check_device(name, check_float_tensor(name, value), self.clouds.device)
        shape = (*self._leading_shape(), channels)
        given = value[None] if value.dim() == 2 and len(shape) == 3 and self.batch_first else value
        if given.dim() != len(shape) or given.shape[-1] != channels or not broadcasts(given, shape):
            raise ValueError(
                f"`{name}` must be an embedding shaped like the tokens, {shape}, got {tuple(value.shape)}; "
                "turn coordinates into one with `FourierEmbedding`"
            )
        return self.rows(given.expand(shape))

    def coordinates(self, pos: Tensor) -> Tensor:
        """The `(N, D)` rows of `pos`, with the padding's set to zero."""
        if not isinstance(pos, Tensor):
            raise TypeError(f"`pos` must be a tensor of coordinates, got {describe(pos)}")
        check_device("pos", pos, self.clouds.device)
        if pos.dim() == 3 and pos.shape[:2] == self._leading_shape():
            pos = self._flatten(pos)
        elif pos.dim() != 2 or pos.shape[0] != self.clouds.num_rows:
            leading = ", ".join(map(str, self._leading_shape()))
            raise ValueError(f"`pos` must have shape ({leading}, D), a row for each token, got {tuple(pos.shape)}")
        return pos if self.padding is None else pos.masked_fill(self.padding[:, None], 0)

    def real_rows(self) -> Tensor | None:
        """The rows that are not padding, or `None` without a key padding mask."""
        return None if self.padding is None else (~self.padding).nonzero()[:, 0]

    def _leading_shape(self) -> tuple[int, ...]:
        if self.dense_shape is None:
            return (self.clouds.num_rows,)
        return self.dense_shape if self.batch_first else self.dense_shape[::-1]

    def _flatten(self, dense: Tensor) -> Tensor:
        return (dense if self.batch_first else dense.transpose(0, 1)).flatten(0, 1)

    def _defuse(self, rows: Tensor, padding: Tensor) -> Tensor:
        """Zero the padding that holds NaN or would overflow: even a zero weight or gradient would spread it."""
        wide = rows.detach().to(torch.promote_types(rows.dtype, torch.float32))
        harmless = torch.linalg.vector_norm(wide, dim=1) < min(torch.finfo(rows.dtype).max ** 0.5, 1e9)
        return rows.masked_fill((padding & ~harmless)[:, None], 0)


def broadcasts(value: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `value`, which has as many axes, can expand to `shape`."""
    return all(size == wanted or size == 1 for size, wanted in zip(value.shape, shape, strict=True))


def as_additive(mask: Tensor) -> Tensor:
    """A bool mask as a float one: `True` means ignore."""
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill(mask, -torch.inf)


def attribute(x: object, name: str, override: Given | None = None) -> Given | Tensor | None:
    """An explicit argument, or failing that the attribute of a `Data` input."""
    return getattr(x, name, None) if override is None and has_attributes(x) else override


class Form(TypedDict, total=False):
    """The keywords of `read_tokens`."""

    batch_first: bool
    batch_size: int | None
    names: tuple[str, str, str]
    like: torch.nn.Module | None
    prepared: Clouds | None


def read_tokens(
    x: object,
    channels: int | None,
    batch: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    *,
    batch_first: bool = True,
    batch_size: int | None = None,
    names: tuple[str, str, str] = ("x", "batch", "key_padding_mask"),
    like: torch.nn.Module | None = None,
    prepared: Clouds | None = None,
) -> Tokens:
    """Check an input and work out its form.

    `names` are the caller's for the input, its ids and its padding. The input must suit the weight of `like`. The
    clouds of a `prepared` pattern stand in for a missing `batch`.
    """
    name = names[0]
    if not isinstance(x, Tensor):
        if not has_attributes(x):
            raise TypeError(f"`{name}` must be a tensor, Data or Batch, got {describe(x)}")
        own_batch = attribute(x, "batch")
        if batch is None or batch is own_batch:
            batch, batch_size = own_batch, batch_size if (count := cloud_count(x)) is None else count
        if (x := attribute(x, "x")) is None:
            raise ValueError(f"`{name}` is a Data object without `x`; set `data.x` to the points' (N, C) features")
    x = check_float_tensor(name, x)
    shape, device = x.shape, x.device
    if len(shape) not in (2, 3) or (channels is not None and shape[-1] != channels):
        width = "C" if channels is None else channels
        dense = f"(B, N, {width})" if batch_first else f"(N, B, {width})"
        raise ValueError(f"`{name}` must have {width} channels, as (N, {width}) or {dense}, got {tuple(shape)}")
    # Reading a parametrised weight would run it once more, and a wrapper may convert its input.
    weight = like._parameters.get("weight") if like is not None and type(like) in (torch.nn.Linear, Linear) else None
    if weight is not None and (weight.dtype != x.dtype or weight.device != device):
        _check_suits(name, x, weight)
    return shared(_read_form, prepared, batch, key_padding_mask, names, shape[:-1], device, batch_first, batch_size)


def _read_form(
    prepared: Clouds | None,
    batch: Tensor | None,
    key_padding_mask: Tensor | None,
    names: tuple[str, str, str],
    shape: tuple[int, ...],
    device: torch.device,
    batch_first: bool,
    batch_size: int | None,
) -> Tokens:
    name, batch_name, padding_name = names
    dense_shape = None
    if len(shape) == 2:
        if batch is not None:
            raise ValueError(f"`{batch_name}` goes with (N, C) tokens, but `{name}` is dense; leave it out")
        dense_shape = (shape[0], shape[1]) if batch_first else (shape[1], shape[0])
        clouds = Clouds.uniform(*dense_shape, device)
    elif batch is None and batch_size is None and prepared and (prepared.num_rows, prepared.device) == (*shape, device):
        clouds = prepared
    else:
        clouds = Clouds(batch, shape[0], device, batch_size, batch_name)
    if key_padding_mask is None:
        return Tokens(clouds, dense_shape, batch_first, None, None)
    key_bias = _read_padding(padding_name, key_padding_mask, dense_shape or (shape[0],), device)
    return Tokens(clouds, dense_shape, batch_first, key_bias == -torch.inf, key_bias)


def _check_suits(name: str, x: Tensor, weight: Tensor) -> None:
    if x.device != weight.device and not weight.is_meta:  # Offloading keeps weights there between calls.
        raise ValueError(f"`{name}` is on {x.device} but the layer is on {weight.device}; move them to one device")
    if x.dtype != weight.dtype and (autocast_dtype(x) is None or weight.dtype == torch.float64):
        raise TypeError(f"`{name}` is {x.dtype} but the layer is {weight.dtype}; convert one with `.to`")


def _read_padding(name: str, mask: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"`{name}` must be a bool tensor (True means padding) or a float one, got {describe(mask)}")
    if mask.shape != shape:
        raise ValueError(f"`{name}` must have shape {shape}, got {tuple(mask.shape)}")
    check_device(name, mask, device)
    return as_additive(mask).reshape(-1)
