"""Whole clouds and windows on the CPU kernel that needs no padding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pointgraph import kernels
from pointgraph.clouds import Clouds
from pointgraph.modes import is_traced, needs_plain_backward
from pointgraph.ops.attention import padded
from pointgraph.ops.attention.fused_graph import kernel_dtype, kernel_refusal
from pointgraph.ops.attention.request import Request, Result
from pointgraph.ops.second_order import differentiable_grads
from pointgraph.patterns.groups import Groups


def refusal(request: Request) -> str | None:
    """Why this back end cannot serve `request`, if it cannot."""
    groups = request.pattern
    if not isinstance(groups, Groups) or request.need_weights or not request.query.is_cpu:
        return "it takes whole clouds and windows on the CPU, and gives no weights"
    if any(mask is not None and mask.requires_grad for mask in (groups.mask, request.key_bias)):
        return "it gives no gradient for a mask"
    if groups.mask is not None and groups.mask.shape[3] == 1:
        return "it would have to write out a mask that broadcasts over the keys"
    if is_traced() and groups.is_dense:
        return "it would break the compiled graph"
    return kernel_refusal(request)


@torch.compiler.disable
def run(request: Request) -> Result:
    dtype = kernel_dtype(request.query)
    if dtype != request.query.dtype:
        query, key, value = (tensor.to(dtype) for tensor in request[:3])
        return Result(run(request._replace(query=query, key=key, value=value)).out.to(request.query.dtype))
    return Result(_GroupAttention.apply(request, *request[:3]) if torch.is_grad_enabled() else _forward(request).out)


def _forward(request: Request) -> Any:
    """The kernel's `Operands`, filled."""
    (query, key, value, groups), precise = request[:4], request.precise_dtype
    assert isinstance(groups, Groups)
    heads, mask = query.shape[1], groups.mask
    statistics = kernels.empty((query.shape[0], 2 * heads), query, precise)
    key_bias = statistics.new_empty(0) if request.key_bias is None else request.key_bias.to(precise)
    if mask is not None:
        mask = mask.to(precise).contiguous().expand(groups.queries.count, heads, groups.queries.longest, -1)
    seeds = [kernels.cpu.dropout.seeds(*rows.shape[:2]) if request.dropout_p else None for rows in (query, key)]
    out = kernels.empty(query.shape, query)
    operands = kernels.cpu.group_attention.Operands(query, key, value, key_bias, mask, *seeds, out, statistics)
    kernels.cpu.group_attention.forward(
        groups.queries.layout, groups.keys.layout, operands, request.scale, request.dropout_p
    )
    return operands


def _in_layout(rows: Tensor, clouds: Clouds) -> Tensor:
    """`(N, h, ...)` as `(B, h, Nmax, ...)`."""
    empty = rows.new_zeros(clouds.count, clouds.longest, *rows.shape[1:])
    return empty.index_put((clouds.batch, clouds.ranks), rows).transpose(1, 2)


def _plain(groups: Groups, operands: Any, scale: float, dropout_p: float, *heads: Tensor) -> list[Tensor]:
    """What the kernel computed, in operations that autograd can follow."""
    query, key, value = heads
    request = Request(query, key, value, groups, scale, key_bias=operands.key_bias if len(operands.key_bias) else None)
    if not dropout_p:
        with sdpa_kernel(SDPBackend.MATH):
            return [padded.run(request).out]
    weights = padded.run(request._replace(need_weights=True)).weights
    assert weights is not None
    seeds = _in_layout(operands.query_seeds, groups.queries), _in_layout(operands.key_seeds, groups.keys)
    weights = weights * kernels.cpu.dropout.survivors(*seeds, dropout_p) * kernels.dropout_scale(dropout_p)
    out = weights @ _in_layout(value.to(weights.dtype), groups.keys)
    return [out[groups.queries.batch, :, groups.queries.ranks].to(value.dtype)]


class _GroupAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *_: Tensor) -> Tensor:
        ctx.groups, ctx.settings = request.pattern, (request.scale, request.dropout_p)
        ctx.save_for_backward(*(operands := _forward(request)))
        return operands.out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        operands, groups = kernels.cpu.group_attention.Operands(*ctx.saved_tensors), ctx.groups
        if needs_plain_backward(grad_out):
            plain = partial(_plain, groups, operands, *ctx.settings)
            return None, *differentiable_grads(plain, operands[:3], [grad_out])
        grads = [kernels.empty(tensor.shape, tensor) for tensor in operands[:3]]
        kernels.cpu.group_attention.backward(
            groups.queries.layout, groups.keys.layout, operands, grad_out, grads, *ctx.settings
        )
        return None, *grads
