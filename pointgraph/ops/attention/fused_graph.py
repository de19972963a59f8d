"""Graph attention on kernels that store nothing of size edges x channels."""

from pointgraph import kernels
from pointgraph.kernels.operands import GraphAttention, Results
from pointgraph.kernels.operation import Operation
from pointgraph.ops.attention import scatter
from pointgraph.ops.attention.request import Request, Result, dropout_factors
from pointgraph.patterns import Graph
from pointgraph.runtime.modes import Modes, needs_grad


def _plain(operands: GraphAttention) -> Results:
    factors = operands.dropout_factors
    return scatter.along_edges(operands, operands.edges.long(), None if factors is None else factors.mul)


def _flops(operands: GraphAttention) -> int:
    (_, heads, size), features = operands.query.shape, 0 if operands.edge_attr is None else operands.edge_attr.shape[1]
    return 4 * operands.edges.shape[1] * heads * (size + features)


_attention = Operation("graph_attention", GraphAttention, kernels.graph_attention, _plain, _flops)


def run(request: Request, modes: Modes) -> Result | str:
    if not isinstance(graph := request.pattern, Graph):
        return "it takes graphs"
    kernel = modes.kernels and modes.kernels.graph_attention
    if reason := request.kernel_refusal(kernel):
        return reason
    assert kernel is not None and graph._by_target is not None
    given = request if request.query.dtype in kernel.DTYPES else request.widened()
    tensors = given.query, given.key, given.value, given.bias, given.edge_query, given.edge_attr
    trains = needs_grad(*tensors)
    operands = GraphAttention(
        *tensors,
        dropout_factors=dropout_factors(request, graph.num_edges) if request.dropout_p else None,
        edges=graph._edges,
        by_target=[*graph._by_target],
        by_source=[*graph._transpose()] if trains else [],
        most_sources=graph._most_sources,
        scale=request.scale,
        need_weights=request.need_weights,
        trains=trains,
    )
    out, edge_out, weights = _attention(operands, kernel, modes)[:3]
    assert out is not None
    if given is request:
        return Result(out, edge_out, weights)
    return Result(out.to(request.query.dtype), None if edge_out is None else edge_out.to(request.query.dtype), weights)
