"""Graph attention on the CSR kernels, as one operator with its gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.kernels import Adjacency
from pointgraph.modes import is_exporting, is_traced, is_transformed, needs_plain_backward
from pointgraph.ops.attention import scatter
from pointgraph.ops.attention.request import Request, Result, dropout_factors
from pointgraph.ops.second_order import differentiable_grads
from pointgraph.patterns import Graph

MAX_HEAD_SIZE = 1024
"""Kernels unroll a head, so compile time grows with it. Edge features have the same limit."""


def kernel_refusal(request: Request) -> str | None:
    """What stops any of our attention kernels from serving `request`."""
    if is_exporting():
        return "an exported graph cannot call it"
    if is_transformed():
        return "torch.func and forward-mode differentiation need plain tensor operations"
    if kernels.for_device(request.query.device) is None:
        return f"it has no kernels for {request.query.device.type} (CUDA needs Triton)"
    if request.value.shape[2] != request.query.shape[2]:
        return "values and keys differ in size"
    if max(request.query.shape[2], 0 if request.edge_attr is None else request.edge_attr.shape[1]) > MAX_HEAD_SIZE:
        return f"heads and edge features are limited to {MAX_HEAD_SIZE} channels"
    return None


def kernel_dtype(query: Tensor) -> torch.dtype:
    """The type that kernels read. Numba has no float16."""
    return torch.float32 if query.is_cpu and query.dtype == torch.float16 else query.dtype


def refusal(request: Request) -> str | None:
    """Why this back end cannot serve `request`, if it cannot."""
    return kernel_refusal(request) if isinstance(request.pattern, Graph) else "it takes graphs"


def run(request: Request) -> Result:
    graph, dtype, wanted = request.pattern, kernel_dtype(request.query), request.query.dtype
    assert isinstance(graph, Graph)
    inputs: list[Any] = [request.query, request.key, request.value, request.edge_query, request.edge_attr]
    inputs = [tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype) for tensor in inputs]
    query, edge_attr = inputs[0], inputs[4]
    inputs.insert(3, request.bias)
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    edges, by_target, by_source = graph._adjacency(with_transpose=trains)
    keep, keeps_weights = dropout_factors(request, graph.num_edges), trains or request.need_weights
    # Eager calls skip the dispatcher, and the empty results that it wants: they cost more than a small graph does.
    if (traced := is_traced()) or keeps_weights or edge_attr is not None:
        call: Any = _forward_op if traced else _EagerAttention.apply if trains else _forward
        structure = [edges, *by_target, *(by_source or ())]
        out, edge_out, weights = call(*inputs, keep, structure, request.scale, keeps_weights)
    else:
        out, weights = kernels.empty(query.shape, query), None
        _kernels(query).forward(by_target, *inputs[:4], keep, None, None, out, None, None, request.scale)
    return Result(
        out if dtype == wanted else out.to(wanted), None if edge_attr is None else edge_out.to(wanted), weights
    )


def _allocate_outputs(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, edge_query: Tensor | None, edge_attr: Tensor | None,
    keep: Tensor | None, structure: list[Tensor], scale: float, keep_weights: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    count, heads, size = query.shape
    precise = torch.promote_types(query.dtype, torch.float32)
    return (
        kernels.empty((count, heads, size), query),
        kernels.empty((count, heads, 0 if edge_attr is None else edge_attr.shape[1]), query),
        kernels.empty((structure[0].shape[1] if keep_weights else 0, heads), query, precise),
    )


def _kernels(query: Tensor) -> Any:
    package = kernels.for_device(query.device)
    assert package is not None
    return package.graph_attention


def _forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, edge_query: Tensor | None, edge_attr: Tensor | None,
    keep: Tensor | None, structure: list[Tensor], scale: float, keep_weights: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`structure` is the edges, their `Adjacency` by target and, for backward, by source."""
    outputs = _allocate_outputs(query, key, value, bias, edge_query, edge_attr, keep, structure, scale, keep_weights)
    by_target = Adjacency(*structure[1:4])
    _kernels(query).forward(by_target, query, key, value, bias, keep, edge_query, edge_attr, *outputs, scale)
    return outputs


def _allocate_grads(
    query: Tensor, key: Tensor, value: Tensor, edge_query: Tensor | None, edge_attr: Tensor | None,
    keep: Tensor | None, weights: Tensor, grad_out: Tensor, grad_edge_out: Tensor | None, grad_weights: Tensor | None,
    structure: list[Tensor], scale: float, edge_attr_trains: bool,
) -> list[Tensor]:  # fmt: skip
    features = 0 if edge_attr is None else edge_attr.shape[1]
    return [
        *(kernels.empty(tensor.shape, tensor) for tensor in (query, key, value, weights)),
        kernels.empty((*query.shape[:2], features), query),
        kernels.empty((weights.shape[0] if edge_attr_trains else 0, features), weights),
    ]


def _backward(
    query: Tensor, key: Tensor, value: Tensor, edge_query: Tensor | None, edge_attr: Tensor | None,
    keep: Tensor | None, weights: Tensor, grad_out: Tensor, grad_edge_out: Tensor | None, grad_weights: Tensor | None,
    structure: list[Tensor], scale: float, edge_attr_trains: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the first six inputs of `_forward`."""
    tensors = query, key, value, edge_query, edge_attr, keep, weights, grad_out, grad_edge_out, grad_weights
    grads = _allocate_grads(*tensors, structure, scale, edge_attr_trains)
    _kernels(query).backward(Adjacency(*structure[1:4]), Adjacency(*structure[4:]), *tensors, grads, scale)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.structure, ctx.scale, _ = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[2])


def _gradients(ctx: Any, *upstream: Tensor | None) -> list[Tensor | None]:
    *inputs, keep, weights = ctx.saved_tensors
    if needs_plain_backward(*upstream):
        plain = partial(scatter.attend, keep=keep, edge_index=ctx.structure[0].long(), scale=ctx.scale)
        return differentiable_grads(plain, inputs, upstream)
    query, key, value, _, edge_query, edge_attr = inputs
    grad_out, grad_edge_out, grad_weights = upstream
    grad_out = torch.zeros_like(query) if grad_out is None else grad_out
    if edge_query is None or grad_edge_out is None:
        grad_edge_out = None if edge_query is None else torch.zeros_like(edge_query)
    grads = (_backward_op if type(query) is not Tensor or is_traced() else _backward)(
        query, key, value, edge_query, edge_attr, keep, weights, grad_out, grad_edge_out, grad_weights, ctx.structure,
        ctx.scale, ctx.needs_input_grad[5],
    )  # fmt: skip
    return [grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=False)]


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        return *_gradients(ctx, *upstream), None, None, None, None


_forward_op = torch.library.custom_op("pointgraph::graph_attention", _forward, mutates_args=())
_forward_op.register_fake(_allocate_outputs)
_forward_op.register_autograd(
    lambda ctx, *upstream: (*_gradients(ctx, *upstream), None, [None] * len(ctx.structure), None, None),
    setup_context=_save,
)
_backward_op = torch.library.custom_op("pointgraph::graph_attention_backward", _backward, mutates_args=())
_backward_op.register_fake(_allocate_grads)
