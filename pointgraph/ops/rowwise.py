"""Run a chain of per-token steps on the CPU, a few cached rows at a time.

Only the chain's input is kept for backward, which recomputes the rest while it needs it. Narrow float32 chains run in
one kernel (`compiled_chain`), and others on torch's own operations (`sliced_chain`).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pointgraph.modes import is_eager_cpu, needs_plain_backward
from pointgraph.ops import compiled_chain, sliced_chain
from pointgraph.ops.second_order import differentiable_grads
from pointgraph.ops.steps import Step


def run(x: Tensor, steps: Sequence[Step], residual: Tensor | None, pieces: int) -> tuple[Tensor, ...]:
    """`residual + steps(x)`, its columns split into `pieces` tensors."""
    tensors = [tensor for step in steps for tensor in step.take_tensors()]
    engine = compiled_chain if compiled_chain.serves(steps, tensors, x, residual) else sliced_chain
    if torch.is_grad_enabled():
        return _Rowwise.apply(engine, steps, pieces, x, residual, *tensors)
    return engine.forward(steps, tensors, x, residual, pieces)


class _Rowwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, engine: Any, steps: Sequence[Step], pieces: int, x: Tensor, residual: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.engine, ctx.steps = engine, steps
        ctx.adds_input, ctx.adds_other = residual is x, residual is not None and residual is not x
        ctx.save_for_backward(x, *tensors)
        return engine.forward(steps, tensors, x, residual, pieces)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        x, *tensors = ctx.saved_tensors

        def whole(x: Tensor, *tensors: Tensor | None) -> Sequence[Tensor]:
            out = sliced_chain.apply_whole(ctx.steps, tensors, x)
            return (out + x if ctx.adds_input else out).chunk(len(upstream), dim=1)

        if needs_plain_backward(*upstream) or not is_eager_cpu(upstream[0]):
            grad_x, *grads = differentiable_grads(whole, [x, *tensors], upstream)
        else:
            # `Module.to` between forward and backward changes parameters in place, unnoticed by autograd.
            engine = ctx.engine if compiled_chain.serves(ctx.steps, tensors, x, None) else sliced_chain
            grad_x, *grads = engine.backward(ctx.steps, tensors, x, upstream, ctx.adds_input)
        return None, None, None, grad_x, upstream[0] if ctx.adds_other else None, *grads
