"""A chain of per-token steps on torch's own operations, in slices of rows that fit the cache."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce, wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.ops.steps import ROW_STEP, Drop, Linear, Parameters, Step

MIN_ROWS = 1024
"""Rows in the smallest full slice: fewer would spend the time on reading wide weights."""
_ELEMENTS_PER_THREAD = 2**19  # Of the widest intermediate: small enough to stay cached, large enough to hide Python.
_MAX_SHARES = 8  # More threads than this would queue for the interpreter's lock.

Chain = list[tuple[Step, Parameters]]


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Steps cast for themselves, since autocast does not reach other threads."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
            return function(*arguments)

    return call


def _share_out(steps: Sequence[Step], x: Tensor) -> list[list[slice]]:
    """Each thread's slices. A slice that stays on one thread stays in its cache; with one share, torch splits it."""
    count, widest = x.shape[0], max(x.shape[1], *(step.outputs for step in steps))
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
    mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad
    return kernels.cpu.runtime.threads.map_on_threads(mode()(work), shares)  # Each thread has modes of its own.


def _prepared(steps: Sequence[Step], tensors: Sequence[Tensor | None]) -> Chain:
    return [(step, step.prepare(tensors[2 * index : 2 * index + 2])) for index, step in enumerate(steps)]


def _apply(chain: Chain, x: Tensor, span: slice) -> Tensor:
    for step, parameters in chain:
        x, _ = step.forward(x, parameters, span)
    return x


@_without_autocast
def apply_whole(steps: Sequence[Step], tensors: Sequence[Tensor | None], x: Tensor) -> Tensor:
    """`steps(x)` on all rows at once, which autograd can follow."""
    return _apply(_prepared(steps, tensors), x, slice(None))


@_without_autocast
def forward(
    steps: Sequence[Step], tensors: Sequence[Tensor | None], x: Tensor, residual: Tensor | None, pieces: int
) -> tuple[Tensor, ...]:
    """`residual + steps(x)`, in `pieces`."""
    chain, shares = _prepared(steps, tensors), _share_out(steps, x)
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


@_without_autocast
def backward(
    steps: Sequence[Step], tensors: Sequence[Tensor | None], x: Tensor, upstream: Sequence[Tensor], adds_input: bool
) -> list[Tensor | None]:
    """The gradients of `x` and of every step's tensors."""
    chain, shares, grad_x = _prepared(steps, tensors), _share_out(steps, x), kernels.empty(x.shape, x)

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
        grads = (own or [None, None]) + grads
    return grad, grads
