"""Run a chain of per-token steps on the CPU in slices of rows that fit the cache.

Only the chain's input is kept for backward, which recomputes each slice while it needs it.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.functional.request import differentiable_grads
from pointgraph.functional.steps import Drop, Linear, Parameters, Step

_ELEMENTS_PER_THREAD = 2**18  # Of the widest intermediate: about a core's second-level cache.
_MIN_ROWS = 1024  # Fewer would spend the time on reading wide weights.


def slice_rows(width: int) -> int:
    """Rows in one slice of a chain whose widest tensor has `width` columns."""
    return max(_ELEMENTS_PER_THREAD * torch.get_num_threads() // width // 256 * 256, _MIN_ROWS)


def rowwise(x: Tensor, steps: Sequence[Step], residual: Tensor | None, pieces: int, rows: int) -> tuple[Tensor, ...]:
    """`residual + steps(x)`, its columns split into `pieces` tensors, taking `rows` rows at a time."""
    tensors = [tensor for step in steps for tensor in step.take_tensors()]
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        if torch.is_grad_enabled():
            return _Rowwise.apply(steps, pieces, rows, x, residual, *tensors)
        return _forward(steps, pieces, rows, x, residual, tensors)


def _spans(count: int, rows: int) -> Iterator[slice]:
    return (slice(start, start + rows) for start in range(0, count, rows))


def _prepared(steps: Sequence[Step], tensors: Sequence[Tensor | None]) -> list[tuple[Step, Parameters]]:
    remaining = iter(tensors)
    return [(step, step.prepare(list(islice(remaining, step.num_tensors)))) for step in steps]


def _apply(chain: list[tuple[Step, Parameters]], x: Tensor, span: slice) -> Tensor:
    for step, parameters in chain:
        x, _ = step.forward(x, parameters, span)
    return x


def _forward(
    steps: Sequence[Step], pieces: int, rows: int, x: Tensor, residual: Tensor | None, tensors: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    chain = _prepared(steps, tensors)
    outs: list[Tensor] = []
    for span in _spans(x.shape[0], rows):
        part = _apply(chain, x[span], span)
        if not outs:
            dtype = part.dtype if residual is None else torch.promote_types(part.dtype, residual.dtype)
            outs = [kernels.empty((x.shape[0], part.shape[1] // pieces), x, dtype) for _ in range(pieces)]
        if residual is not None:
            torch.add(residual[span], part, out=outs[0][span])
            continue
        for out, piece in zip(outs, part.chunk(pieces, dim=1), strict=True):
            out[span] = piece
    return tuple(outs)


class _Rowwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, steps: Sequence[Step], pieces: int, rows: int, x: Tensor, residual: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.steps, ctx.rows = steps, rows
        ctx.adds_input, ctx.adds_other = residual is x, residual is not None and residual is not x
        ctx.save_for_backward(x, *tensors)
        return _forward(steps, pieces, rows, x, residual, tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        x, *tensors = ctx.saved_tensors

        def whole(x: Tensor, *tensors: Tensor | None) -> Sequence[Tensor]:
            out = _apply(_prepared(ctx.steps, tensors), x, slice(None))
            return (out + x if ctx.adds_input else out).chunk(len(upstream), dim=1)

        if torch.is_grad_enabled():
            grad_x, *grads = differentiable_grads(whole, [x, *tensors], upstream)
        else:
            grad_x, *grads = _backward(_prepared(ctx.steps, tensors), ctx.rows, x, upstream, ctx.adds_input)
        return None, None, None, grad_x, upstream[0] if ctx.adds_other else None, *grads


def _backward(
    chain: list[tuple[Step, Parameters]], rows: int, x: Tensor, upstream: Sequence[Tensor], adds_input: bool
) -> list[Tensor | None]:
    """The gradients of `x` and of every step's tensors."""
    grad_x = kernels.empty(x.shape, x)
    totals: list[list[Tensor | None]] = [[None] * len(parameters) for _, parameters in chain]
    # Nothing reads the result of a final linear step, or of the dropout after it.
    last = max(index for index, (step, _) in enumerate(chain) if index == 0 or not isinstance(step, Drop))
    needed = last + (not isinstance(chain[last][0], Linear))
    for span in _spans(x.shape[0], rows):
        inputs, memos = [x[span]], []
        for index, (step, parameters) in enumerate(chain):
            out, memo = step.forward(inputs[-1], parameters, span) if index < needed else (inputs[-1], None)
            inputs.append(out)
            memos.append(memo)
        inputs.pop()
        grad = upstream[0][span] if len(upstream) == 1 else torch.cat([piece[span] for piece in upstream], dim=1)
        for (step, parameters), sums in zip(reversed(chain), reversed(totals), strict=True):
            grad, *parts = step.backward(grad, inputs.pop(), memos.pop(), parameters, span)
            for index, (total, part) in enumerate(zip(sums, parts, strict=True)):
                if part is not None:
                    sums[index] = (
                        part.to(torch.promote_types(part.dtype, torch.float32)) if total is None else total.add_(part)
                    )
        if adds_input:
            torch.add(grad, upstream[0][span], out=grad_x[span])
        else:
            grad_x[span] = grad
    return [grad_x, *(total for sums in totals for total in sums)]
