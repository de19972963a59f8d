"""Whole clouds and windows on kernels that need no padding."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pointgraph import kernels
from pointgraph.inputs.clouds import Clouds, Layout
from pointgraph.kernels.elementwise import draw_seeds, seeded_dropout
from pointgraph.kernels.operands import GroupAttention, Results
from pointgraph.kernels.operation import Operation
from pointgraph.ops.attention import padded
from pointgraph.ops.attention.request import Request, Result
from pointgraph.patterns.groups import Groups, groups_between, list_keys
from pointgraph.runtime.modes import Modes, has_values, is_exporting


def _in_layout(rows: Tensor, clouds: Clouds) -> Tensor:
    """`(N, h, ...)` as `(B, h, Nmax, ...)`."""
    empty = rows.new_zeros(clouds.count, clouds.longest, *rows.shape[1:])
    return empty.index_put((clouds.batch, clouds.ranks), rows).transpose(1, 2)


def _with_own_keys(operands: GroupAttention, key_starts: Tensor) -> GroupAttention:
    """The same, with a copy of each borrowed key."""
    keys, rows = list_keys(Layout(operands.key_ptr, operands.key_order), key_starts)
    return operands._replace(
        key=operands.key.index_select(0, rows),
        value=operands.value.index_select(0, rows),
        key_bias=None if operands.key_bias is None else operands.key_bias.index_select(0, rows),
        key_seeds=None if operands.key_seeds is None else operands.key_seeds.index_select(0, rows),
        key_ptr=keys.layout.ptr,
        key_order=None,
        key_starts=None,
    )


def _plain(operands: GroupAttention) -> Results:
    with sdpa_kernel(SDPBackend.MATH):  # Torch's other kernels have no second derivative.
        return _lean_plain(operands)


def _lean_plain(operands: GroupAttention) -> Results:
    if operands.key_starts is not None:
        operands = _with_own_keys(operands, operands.key_starts)
    query, key, value, key_bias, mask = operands[:5]
    queries = Clouds.from_layout(Layout(operands.query_ptr, operands.query_order), query.shape[0])
    keys = Clouds.from_layout(Layout(operands.key_ptr, operands.key_order), key.shape[0])
    request = Request(query, key, value, groups_between(queries, keys, mask), operands.scale, key_bias=key_bias)
    if operands.query_seeds is None or operands.key_seeds is None:
        return [padded.attend(request).out]
    weights = padded.attend(request._replace(need_weights=True)).weights
    assert weights is not None
    seeds = _in_layout(operands.query_seeds, queries), _in_layout(operands.key_seeds, keys)
    out = seeded_dropout(weights, *seeds, operands.dropout_p) @ _in_layout(value.to(weights.dtype), keys)
    return [out[queries.batch, :, queries.ranks].to(value.dtype)]


def _flops(operands: GroupAttention) -> int:
    if has_values(operands.query_ptr):
        key_starts = operands.key_ptr[:-1] if operands.key_starts is None else operands.key_starts
        pairs = int((operands.query_ptr.diff() * (operands.key_ptr[1:] - key_starts)).sum())
    else:  # Exact for dense input.
        pairs = operands.query.shape[0] * operands.key.shape[0] // torch.sym_max(operands.key_ptr.shape[0] - 1, 1)
    return 4 * pairs * operands.query.shape[1] * operands.query.shape[2]


_attention = Operation("group_attention", GroupAttention, kernels.group_attention, _plain, _flops, _lean_plain)


def run(request: Request, modes: Modes) -> Result | str:
    if not isinstance(groups := request.pattern, Groups) or request.need_weights:
        return "it takes whole clouds and windows, and gives no weights"
    kernel = modes.kernels and modes.kernels.group_attention
    if kernel is None and is_exporting() and not groups.is_dense:
        # Standard operators cannot express ragged groups, so an exported program holds ours.
        kernel = kernels.find(kernels.group_attention, request.query)
    if reason := request.kernel_refusal(kernel):
        return reason
    if kernel is None or not kernel.serves(request.query):
        return "its kernel does not take heads of this type and size on this GPU"
    query, key, value = (request if request.query.dtype in kernel.DTYPES else request.widened())[:3]
    queries = groups.queries.layout
    keys = queries if groups.keys is groups.queries or groups.key_starts is not None else groups.keys.layout
    if keys is not queries and not has_values(query):  # An exported program has no other check of the clouds.
        torch._check(keys.ptr.shape[0] == queries.ptr.shape[0])
    operands = GroupAttention(
        query,
        key,
        value,
        request.key_bias,
        groups.mask,
        *queries,
        *keys,
        query_seeds=draw_seeds(query.shape[:2], query) if request.dropout_p else None,
        key_seeds=draw_seeds(key.shape[:2], key) if request.dropout_p else None,
        scale=request.scale,
        dropout_p=request.dropout_p,
        key_starts=groups.key_starts,
    )
    out = _attention(operands, kernel, modes)[0]
    assert out is not None
    return Result(out if query is request.query else out.to(request.query.dtype))
