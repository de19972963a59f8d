"""Unpooling, whose gradient is a sum over segments. Torch's own adds into zeros, with atomics."""

import torch
from torch import Tensor

from pointgraph.kernels.cuda import segments
from pointgraph.kernels.operands import Gradients, Results, Segments, Unpooling


def allocate(operands: Unpooling) -> Results:
    return [operands.values.new_empty(operands.segment.shape[0], operands.values.shape[1])]


def forward(operands: Unpooling, results: list[Tensor]) -> None:
    torch.index_select(operands.values, 0, operands.segment, out=results[0])


def backward(operands: Unpooling, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    sums = Segments(grad_results[0], operands.segment, operands.ptr, operands.order, "sum")
    segments.forward(sums, results := sums.allocate())  # type: ignore[arg-type]
    return {"values": results[0]}
