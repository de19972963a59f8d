"""Padded batches into `scaled_dot_product_attention`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad, scaled_dot_product_attention

from pointgraph.ops.attention.request import Request, Result
from pointgraph.ops.attention.scatter import segment_softmax
from pointgraph.patterns import Graph
from pointgraph.patterns.buckets import Bucket
from pointgraph.patterns.dense import pair_places
from pointgraph.patterns.groups import Groups, groups_between
from pointgraph.runtime.checks import check_dense_size
from pointgraph.runtime.modes import Modes, is_exporting, is_traced

MAX_BATCH_ROWS = 65_535
"""CUDA's fused attention kernels launch one grid row for each sample."""
_BATCH_LIMITS = {"cuda": MAX_BATCH_ROWS}


def run(request: Request, modes: Modes) -> Result | str:
    return attend(request) if request.edge_attr is None else "a dense mask cannot carry edge features"


def attend(request: Request) -> Result:
    """Serve any request without edge features."""
    pattern = request.pattern
    if isinstance(pattern, Graph):
        return _attend_graph(request, pattern)
    assert isinstance(pattern, Groups)
    if request.need_weights or request.on_weights is not None:
        _check_size("the attention weights", request, pattern)
    if pattern.queries.shape is None or pattern.keys.shape is None:
        return _attend_ragged(request, pattern)
    query = _in_batches(request.query, pattern.queries.shape)
    key, value = _in_batches(request.key, pattern.keys.shape), _in_batches(request.value, pattern.keys.shape)
    key_bias = None if request.key_bias is None else request.key_bias.reshape(pattern.keys.shape)
    out, weights = _attend_batch(request, query, key, value, pattern.mask, key_bias)
    return Result(out, None, weights)


def _in_batches(heads: Tensor, shape: Sequence[int]) -> Tensor:
    """Not `unflatten`, which torch 2.11 cannot compile under a default device."""
    return heads.reshape(*shape, *heads.shape[1:])


def _check_size(what: str, request: Request, groups: Groups) -> None:
    pairs = groups.queries.count * groups.queries.longest * groups.keys.longest
    num_bytes = 3 * pairs * request.query.shape[1] * request.precise_dtype.itemsize  # Logits, weights and a copy.
    check_dense_size(what, num_bytes, request.query.device, "attend along a graph or a neighbourhood instead")


def _attend_batch(
    request: Request, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, key_bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Attention on `(b, T, h, d)` tensors. The output comes back as `(b * T, h, d)`."""
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if key_bias is not None:
        key_bias = key_bias[:, None, None]
        mask = key_bias if mask is None else torch.where(key_bias == -torch.inf, key_bias, mask + key_bias)
    weights = None
    if request.need_weights or request.on_weights is not None or 0 in (query.shape[0], query.shape[2], key.shape[2]):
        precise = request.precise_dtype
        logits = (query.to(precise) * request.scale) @ key.to(precise).mT
        logits = logits if mask is None else logits + mask.to(precise)
        shut = (logits == -torch.inf).all(-1, keepdim=True)
        weights = logits.masked_fill(shut, 0).softmax(-1).masked_fill(shut, 0)
        kept = dropout(weights, request.dropout_p) if request.on_weights is None else request.on_weights(weights)
        out = (kept @ value.to(precise)).to(query.dtype)
    else:
        out = _fused_attention(request, query, key, value, mask)
    return out.transpose(1, 2).flatten(0, 1), weights


def _fused_attention(request: Request, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    limit = _BATCH_LIMITS.get(query.device.type)
    if limit is not None and not is_exporting() and query.shape[0] > limit:
        queries = query.split(limit)
        masks = [mask] * len(queries) if mask is None or len(mask) == 1 else list(mask.split(limit))
        parts = zip(queries, key.split(limit), value.split(limit), masks, strict=True)
        return torch.cat([_fused_attention(request, *part) for part in parts])
    shut = None
    if mask is not None:
        mask = mask.to(query.dtype)
        if not query.is_cpu or is_traced():  # Only torch's own CPU kernel is known to give zeros for an empty row.
            shut = (mask == -torch.inf).all(-1, keepdim=True)
            mask = mask.masked_fill(shut, 0).expand(-1, -1, -1, key.shape[2]).contiguous()
    scale = request.scale
    if scale <= 0:  # Some kernels scale after masking, or take the scale's square root.
        query, scale = query * scale, 1.0
    size = value.shape[3]
    query, key, value = _fit_fused_kernels(query, key, value)
    if request.dropout_p == 1:  # Some kernels divide by the share that is kept.
        out = scaled_dot_product_attention(query, key, value, mask, scale=scale) * 0
    else:
        out = scaled_dot_product_attention(query, key, value, mask, request.dropout_p, scale=scale)
    out = out if out.shape[3] == size else out[..., :size]
    return out if shut is None else out.masked_fill(shut, 0)


def _fit_fused_kernels(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Torch's fused kernels take contiguous heads of one size, on a GPU in whole 16-byte vectors.

    Any others would go to its math kernel, which holds every logit. Channels of zeros change no result.
    """
    step = 1 if query.is_cpu else 16 // query.dtype.itemsize
    size, fitted = (max(query.shape[3], value.shape[3]) + step - 1) // step * step, []
    for heads in query, key, value:
        heads = heads if heads.shape[3] == size else pad(heads, (0, size - heads.shape[3]))
        fitted.append(heads if heads.stride(3) == 1 else heads.clone(memory_format=torch.contiguous_format))
    return fitted


def _bucket_mask(mask: Tensor, bucket: Bucket) -> Tensor:
    mask = mask[:, :, : bucket.query_padding.shape[1], : bucket.key_padding.shape[1]]
    mask = mask if len(mask) == 1 else mask.index_select(0, bucket.groups)
    return torch.where(bucket.query_padding[:, None, :, None], 0, mask)


@torch.compiler.disable
def _attend_ragged(request: Request, groups: Groups) -> Result:
    plan = groups.buckets
    query_counts = [bucket.query_padding.numel() for bucket in plan.buckets]
    key_counts = [bucket.key_padding.numel() for bucket in plan.buckets]
    query = request.query.index_select(0, plan.query_rows)
    key, value = request.key.index_select(0, plan.key_rows), request.value.index_select(0, plan.key_rows)
    key_bias = query.new_zeros(len(key)) if request.key_bias is None else request.key_bias[plan.key_rows]
    # What a query without keys gets. Summing nothing keeps the inputs in the graph, so that backward always works.
    outs = [value[:0].sum(0, keepdim=True) + query[:0].sum() + key[:0].sum()]
    all_weights = None
    if request.need_weights:
        all_weights = query.new_zeros(groups.queries.count, query.shape[1], *plan.longest, dtype=request.precise_dtype)
    parts = query.split(query_counts), key.split(key_counts), value.split(key_counts), key_bias.split(key_counts)
    for bucket, query, key, value, key_bias in zip(plan.buckets, *parts, strict=True):
        query_shape, key_shape = bucket.query_padding.shape, bucket.key_padding.shape
        masks_keys = bucket.pads_keys or request.key_bias is not None
        out, weights = _attend_batch(
            request,
            _in_batches(query, query_shape),
            _in_batches(key, key_shape),
            _in_batches(value, key_shape),
            None if groups.mask is None else _bucket_mask(groups.mask, bucket),
            key_bias.view(key_shape).masked_fill(bucket.key_padding, -torch.inf) if masks_keys else None,
        )
        outs.insert(-1, out)
        if all_weights is not None and weights is not None:
            padding = bucket.query_padding[:, None, :, None] | bucket.key_padding[:, None, None]
            all_weights[bucket.groups, :, : query_shape[1], : key_shape[1]] = weights.masked_fill(padding, 0)
    return Result(torch.cat(outs).index_select(0, plan.slots), None, all_weights)


@torch.compiler.disable
def _attend_graph(request: Request, graph: Graph) -> Result:
    """The graph becomes a mask. A pair's entry is the log-sum-exp of its edges' biases."""
    count = max(graph.query_clouds.count, graph.key_clouds.count)
    queries, keys = graph.query_clouds.with_count(count), graph.key_clouds.with_count(count)
    _check_size("the graph as a dense mask", request, groups_between(queries, keys))
    cloud, row, column = pair_places(graph.edge_index, queries, keys)
    rows, columns = queries.longest, keys.longest
    bias = request.bias
    if bias is None:
        bias = request.query.new_zeros((graph.num_edges, 1), dtype=request.precise_dtype)
    shares, mask = segment_softmax(bias, (cloud * rows + row) * columns + column, count * rows * columns)
    mask = mask.view(count, rows, columns, bias.shape[1]).permute(0, 3, 1, 2)
    out, _, weights = attend(request._replace(pattern=groups_between(queries, keys, mask), bias=None))
    return Result(out, None, None if weights is None else weights[cloud, :, row, column] * shares)
