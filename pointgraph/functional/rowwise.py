"""Run a chain of per-token steps on the CPU in slices of rows that fit the cache.

Only the chain's input is kept for backward, which recomputes each slice while it needs it.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.functional.second_order import differentiable_grads
from pointgraph.functional.steps import ROW_STEP, Drop, Linear, Parameters, Step
from pointgraph.modes import autocast_dtype

MIN_ROWS = 1024
"""Rows in the smallest full slice: fewer would spend the time on reading wide weights."""
_ELEMENTS_PER_THREAD = 2**19  # Of the widest intermediate: small enough to stay cached, large enough to hide Python.
_MAX_SHARES = 8  # More threads than this would queue for the interpreter's lock.

Chain = list[tuple[Step, Parameters]]


def run(x: Tensor, steps: Sequence[Step], residual: Tensor | None, pieces: int, widest: int) -> tuple[Tensor, ...]:
    """`residual + steps(x)`, its columns split into `pieces` tensors. No step has over `widest` columns."""
    tensors = [tensor for step in steps for tensor in step.take_tensors()]
    shares = _share_out(x.shape[0], widest)
    with nullcontext() if autocast_dtype(x) is None else torch.autocast("cpu", enabled=False):  # Steps cast.
        if torch.is_grad_enabled():
            return _Rowwise.apply(steps, pieces, shares, x, residual, *tensors)
        return _forward(_prepared(steps, tensors), pieces, shares, x, residual)


def _share_out(count: int, widest: int) -> list[list[slice]]:
    """Each thread's slices. A slice that stays on one thread stays in its cache; with one share, torch splits it."""
    if count <= MIN_ROWS:
        return [[slice(0, count)]]
    threads, rows = torch.get_num_threads(), max(_ELEMENTS_PER_THREAD // widest // ROW_STEP * ROW_STEP, MIN_ROWS)
    if threads > _MAX_SHARES or 2 * count < threads * MIN_ROWS:
        threads, rows = 1, rows * threads
    bounds = [count * thread // threads // ROW_STEP * ROW_STEP for thread in range(threads + 1)]
    shares = [
        [slice(start, min(start + rows, end)) for start in range(first, end, rows)] for first, end in pairwise(bounds)
    ]
    if bounds[-1] < count:  # The last few rows go alone, so that no slice needs padding.
        shares[0].append(slice(bounds[-1], count))
    return [share for share in shares if share]


def _on_threads(work: Callable[[list[slice]], Any], shares: list[list[slice]]) -> list[Any]:
    results, inference = [None] * len(shares), torch.is_inference_mode_enabled()

    def task(index: int, _: int) -> None:
        with torch.inference_mode() if inference else torch.no_grad():  # Each thread has modes of its own.
            results[index] = work(shares[index])

    kernels.cpu.threads.parallel_for(task, len(shares), 1)
    return results


def _prepared(steps: Sequence[Step], tensors: Sequence[Tensor | None]) -> Chain:
    remaining = iter(tensors)
    return [(step, step.prepare(list(islice(remaining, step.num_tensors)))) for step in steps]


def _apply(chain: Chain, x: Tensor, span: slice) -> Tensor:
    for step, parameters in chain:
        x, _ = step.forward(x, parameters, span)
    return x


def _forward(
    chain: Chain, pieces: int, shares: list[list[slice]], x: Tensor, residual: Tensor | None
) -> tuple[Tensor, ...]:
    if shares == [[slice(0, len(x))]]:
        out = _apply(chain, x, slice(None))
        out = out if residual is None else residual + out
        return tuple(piece.detach() for piece in out.chunk(pieces, dim=1))  # Views could not be changed in place.
    weights = [parameters[0] for step, parameters in chain if isinstance(step, Linear)]
    width, dtype = (len(weights[-1]), weights[-1].dtype) if weights else (x.shape[1], x.dtype)
    dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    outs = tuple(kernels.empty((len(x), width // pieces), x, dtype) for _ in range(pieces))

    def work(spans: list[slice]) -> None:
        for span in spans:
            part = _apply(chain, x[span], span)
            if residual is not None:
                torch.add(residual[span], part, out=outs[0][span])
            else:
                torch.split_with_sizes_copy(part, [width // pieces] * pieces, 1, out=[out[span] for out in outs])

    _on_threads(work, shares)
    return outs


class _Rowwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, steps: Sequence[Step], pieces: int, shares: list[list[slice]], x: Tensor, residual: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.steps, ctx.shares = steps, shares
        ctx.adds_input, ctx.adds_other = residual is x, residual is not None and residual is not x
        ctx.save_for_backward(x, *tensors)
        return _forward(_prepared(steps, tensors), pieces, shares, x, residual)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        x, *tensors = ctx.saved_tensors

        def whole(x: Tensor, *tensors: Tensor | None) -> Sequence[Tensor]:
            out = _apply(_prepared(ctx.steps, tensors), x, slice(None))
            return (out + x if ctx.adds_input else out).chunk(len(upstream), dim=1)

        with torch.autocast("cpu", enabled=False):
            if torch.is_grad_enabled():
                grad_x, *grads = differentiable_grads(whole, [x, *tensors], upstream)
            else:
                grad_x, *grads = _backward(_prepared(ctx.steps, tensors), ctx.shares, x, upstream, ctx.adds_input)
        return None, None, None, grad_x, upstream[0] if ctx.adds_other else None, *grads


def _backward(
    chain: Chain, shares: list[list[slice]], x: Tensor, upstream: Sequence[Tensor], adds_input: bool
) -> list[Tensor | None]:
    """The gradients of `x` and of every step's tensors."""
    grad_x = kernels.empty(x.shape, x)

    def one_slice(span: slice) -> list[Tensor | None]:
        grad = upstream[0][span] if len(upstream) == 1 else torch.cat([piece[span] for piece in upstream], dim=1)
        grad, grads = _backpropagate(chain, x[span], grad, span)
        if adds_input:
            torch.add(grad, upstream[0][span], out=grad_x[span])
        else:
            grad_x[span] = grad
        return grads

    return [grad_x, *reduce(_add, _on_threads(lambda spans: reduce(_add, map(one_slice, spans)), shares))]


def _add(totals: list[Any], parts: list[Any]) -> list[Any]:
    """Gradients add up in at least float32."""
    pairs = zip(totals, parts, strict=True)
    return [a if a is None else a.to(torch.promote_types(a.dtype, torch.float32)).add_(b) for a, b in pairs]


def _backpropagate(chain: Chain, x: Tensor, grad: Tensor, span: slice) -> tuple[Tensor, list[Tensor | None]]:
    # Nothing reads the result of a final linear step, or of the dropout after it.
    last = max(index for index, (step, _) in enumerate(chain) if index == 0 or not isinstance(step, Drop))
    needed = last + (not isinstance(chain[last][0], Linear))
    tape = []
    for index, (step, parameters) in enumerate(chain):
        out, memo = step.forward(x, parameters, span) if index < needed else (x, None)
        tape.append((x, memo))
        x = out
    grads: list[Tensor | None] = []
    for step, parameters in reversed(chain):
        grad, *own = step.backward(grad, *tape.pop(), parameters, span)
        grads = own + grads
    return grad, grads
