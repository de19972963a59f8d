"""The attention function."""

from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.ops.attention.dispatch import attend, attention_backend
from pointgraph.ops.attention.request import Request, check_cutoff, read_bias
from pointgraph.patterns.masks import Mask, read_mask
from pointgraph.runtime.checks import check_device, check_float_tensor, check_probability, check_scale
from pointgraph.runtime.modes import autocast_dtype

__all__ = ["attention", "attention_backend"]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Mask,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Softmax attention along a pattern. A query with nothing to attend to gets zeros.

    Args:
        query: `(T, h, d)`.
        key: `(S, h, d)`.
        value: `(S, h, d)`.
        pattern: A prepared pattern, an `edge_index`, a bool or float mask, or `None` for all keys.
        bias: `(E, h)`, `(E, 1)` or `(E,)`, added to the logits of a graph's edges, in the order they were given.
        scale: Multiplies the dot products. The default is `d ** -0.5`.
        dropout_p: Share of the weights to drop. Pass 0 outside training.

    Returns:
        `(T, h, d)`.

    Example:
        >>> q = k = v = torch.ones(3, 2, 8)
        >>> attention(q, k, v, torch.tensor([[0, 1], [1, 1]]))[:, 0, 0].tolist()
        [0.0, 1.0, 0.0]
    """
    query, key, value = _read_heads(query, key, value)
    queries, keys = Clouds(None, query.shape[0], query.device), Clouds(None, key.shape[0], query.device)
    prepared = read_mask("pattern", pattern, queries, keys, query.shape[1])
    check_cutoff(prepared)
    scale = query.shape[2] ** -0.5 if scale is None else check_scale("scale", scale)
    request = Request(query, key, value, prepared, scale, check_probability("dropout_p", dropout_p))
    if bias is not None:
        request = request._replace(bias=read_bias(bias, request))
    return attend(request).out


def _read_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        check_device(name, check_float_tensor(name, tensor), query.device)
        if tensor.dim() != 3 or 0 in tensor.shape[1:]:
            raise ValueError(f"`{name}` must have shape (N, heads, head size), got {tuple(tensor.shape)}")
    if key.shape[1:] != query.shape[1:] or value.shape[:2] != key.shape[:2]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise ValueError(f"`query`, `key` and `value` must have shapes (T, h, d), (S, h, d), (S, h, d), got {shapes}")
    if (dtype := autocast_dtype(query)) is not None:
        return query.to(dtype), key.to(dtype), value.to(dtype)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"`query`, `key` and `value` must share a dtype, got {query.dtype}, {key.dtype}, {value.dtype}")
    return query, key, value
