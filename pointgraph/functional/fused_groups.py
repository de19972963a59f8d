"""Whole clouds and windows on the CPU kernel that needs no padding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pointgraph import kernels
from pointgraph.functional import padded
from pointgraph.functional.fused import kernel_dtype, kernel_refusal
from pointgraph.functional.request import Request, Result
from pointgraph.functional.second_order import differentiable_grads
from pointgraph.modes import is_traced, needs_plain_backward
from pointgraph.patterns.groups import Groups


def plain_groups_refusal(request: Request) -> str | None:
    """What stops a kernel that knows only the groups' bounds from serving `request`."""
    if not isinstance(request.pattern, Groups):
        return "it takes whole clouds and windows"
    if request.pattern.mask is not None or request.dropout_p or request.need_weights:
        return "it takes no dense mask or dropout, and gives no weights"
    return None


def refusal(request: Request) -> str | None:
    """Why this back end cannot serve `request`, if it cannot."""
    if not request.query.is_cpu:
        return "it runs on the CPU"
    if request.key_bias is not None and request.key_bias.requires_grad:
        return "it gives no gradient for a key padding mask"
    if is_traced() and isinstance(request.pattern, Groups) and request.pattern.is_dense:
        return "it would break the compiled graph"
    return plain_groups_refusal(request) or kernel_refusal(request)


@torch.compiler.disable
def run(request: Request) -> Result:
    dtype = kernel_dtype(request.query)
    if dtype != request.query.dtype:
        query, key, value = (tensor.to(dtype) for tensor in request[:3])
        return Result(run(request._replace(query=query, key=key, value=value)).out.to(request.query.dtype))
    return Result(_GroupAttention.apply(request, *request[:3]) if torch.is_grad_enabled() else _forward(request)[4])


def _forward(request: Request) -> tuple[Tensor, ...]:
    """Query, key, value, key bias, output and softmax statistics."""
    query, key, value, groups = request[:4]
    assert isinstance(groups, Groups)
    statistics = kernels.empty((query.shape[0], 2 * query.shape[1]), query, request.precise_dtype)
    key_bias = statistics.new_empty(0) if request.key_bias is None else request.key_bias.to(statistics.dtype)
    tensors = query, key, value, key_bias, kernels.empty(query.shape, query), statistics
    kernels.cpu.groups.forward(groups.queries.layout, groups.keys.layout, *tensors, request.scale)
    return tensors


class _GroupAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *_: Tensor) -> Tensor:
        ctx.groups, ctx.scale = request.pattern, request.scale
        ctx.save_for_backward(*(tensors := _forward(request)))
        return tensors[4]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        tensors, groups = ctx.saved_tensors, ctx.groups
        if needs_plain_backward(grad_out):
            key_bias = tensors[3] if len(tensors[3]) else None

            def plain(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
                with sdpa_kernel(SDPBackend.MATH):
                    return [padded.run(Request(query, key, value, groups, ctx.scale, key_bias=key_bias)).out]

            return None, *differentiable_grads(plain, tensors[:3], [grad_out])
        grads = [kernels.empty(tensor.shape, tensor) for tensor in tensors[:3]]
        kernels.cpu.groups.backward(groups.queries.layout, groups.keys.layout, *tensors, grad_out, grads, ctx.scale)
        return None, *grads
