"""Linears and MLPs on torch's own operations, in slices of rows that stay in one core's cache."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from pointgraph.kernels.cpu.runtime import threads
from pointgraph.kernels.elementwise import ACTIVATIONS, ROW_STEP, apply, seeded_dropout
from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Gradients, Projection, precise_dtype

MIN_ROWS = 1024  # In a full slice: fewer would spend the time on reading wide weights.
_ELEMENTS_PER_THREAD = 2**19  # Of the widest intermediate: small enough to stay cached, large enough to hide Python.
_MIN_BYTES = 2**23  # Smaller inputs stay cached without slicing.
_MAX_SHARES = 8  # More threads than this would queue for the interpreter's lock.
# oneDNN uses the full vector width on every x86 processor, where the default BLAS does so only on Intel's.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MIN_WORK = 2**22  # Multiply-adds below which its call costs more than it saves.
Result = TypeVar("Result")


def wins(operands: Projection) -> bool:
    """Whether this beats whole tensors: through the cache, or through oneDNN's wider vectors."""
    x = operands.x
    if x.dtype is not torch.float32 or operands.cast is not None:
        return x.numel() * (operands.cast or x.dtype).itemsize >= _MIN_BYTES
    return x.shape[0] >= MIN_ROWS or (_HAS_AVX512 and _suits_onednn(x, x.shape[1]))


def _whole_steps(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, spare)) if (spare := -x.shape[0] % ROW_STEP) else x


def _suits_onednn(x: Tensor, columns: int) -> bool:
    is_large = x.numel() * columns >= _ONEDNN_MIN_WORK
    return _HAS_ONEDNN and is_large and x.dtype is torch.float32 and bool(torch.backends.mkldnn.enabled)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _suits_onednn(x, weight.shape[0]):
        return F.linear(x, weight, bias)
    out = _onednn_linear(padded := _whole_steps(x), weight, bias)
    return out if padded is x else out[: x.shape[0]]


def _linear_backward(grad: Tensor, x: Tensor, weight: Tensor, name: str, wanted: list[str]) -> dict[str, Tensor]:
    """The gradients of `x` and, if they are `wanted`, of the weight called `name` and of its bias."""
    # oneDNN copies transposed operands, which AVX2 does not repay.
    wins = _HAS_AVX512 and _suits_onednn(x, weight.shape[0])
    grads = {"x": _linear(grad, weight.t(), None) if wins else grad @ weight}
    if (bias_name := name.replace("weight", "bias")) in wanted:
        grads[bias_name] = grad.sum(0)
    if name in wanted and wins:  # The first operand is copied, so that is the narrower one.
        grad, x = _whole_steps(grad).t(), _whole_steps(x).t()
        grads[name] = _onednn_linear(grad, x) if len(grad) <= len(x) else _onednn_linear(x, grad).t()
    elif name in wanted:
        grads[name] = grad.t() @ x
    return grads


def _on_threads(work: Callable[[list[slice]], Result], operands: Projection) -> list[Result]:
    """`work` on each thread's slices. With one share, torch splits each operation."""
    count, widest = len(operands.x), max(*operands.weight.shape, operands.width)
    if count <= MIN_ROWS and not torch.is_autocast_enabled("cpu"):
        return [work([slice(0, count)])]
    shares, rows = torch.get_num_threads(), max(_ELEMENTS_PER_THREAD // widest // ROW_STEP * ROW_STEP, MIN_ROWS)
    if shares > _MAX_SHARES or 2 * count < shares * MIN_ROWS:
        shares, rows = 1, rows * shares
    bounds = [count * share // shares // ROW_STEP * ROW_STEP for share in range(shares)] + [count]
    spans = [
        [slice(start, min(start + rows, end)) for start in range(first, end, rows)] for first, end in pairwise(bounds)
    ]
    mode = torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad

    def in_modes(share: list[slice]) -> Result:  # Each thread has modes of its own.
        with mode(), torch.autocast("cpu", enabled=False):
            return work(share)

    return threads.map_on_threads(in_modes, [share for share in spans if share])


def _cast(operands: Projection) -> Projection:
    """With the linears in the type of the products."""
    if operands.cast is None:
        return operands
    tensors = {name: getattr(operands, name) for name in ("weight", "bias", "out_weight", "out_bias")}
    return operands._replace(**{name: each.to(operands.cast) for name, each in tensors.items() if each is not None})


def _normed(operands: Projection, x: Tensor) -> Sequence[Tensor]:
    """The first product's input, then a layer norm's mean or an RMS norm's plain result, then 1 / deviation."""
    weight, eps = operands.norm_weight, operands.norm_eps
    if eps is None:
        return [x.to(operands.weight.dtype)]
    if operands.centres:
        out, *statistics = torch.native_layer_norm(x, x.shape[1:], weight, operands.norm_bias, eps)
    else:
        length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=precise_dtype(x))
        inverse = (length.square() / x.shape[1] + eps).rsqrt()
        unit = x * inverse
        out, statistics = unit if weight is None else unit * weight, [unit, inverse]
    return [out.to(operands.weight.dtype), *statistics]


def _norm_backward(
    operands: Projection, grad: Tensor, x: Tensor, statistics: list[Tensor], wanted: list[str]
) -> dict[str, Tensor]:
    weight = operands.norm_weight
    if operands.centres:
        asked = [True, "norm_weight" in wanted, "norm_bias" in wanted]
        grads = torch.ops.aten.native_layer_norm_backward.default(
            grad.to(x.dtype), x, x.shape[1:], *statistics, weight, operands.norm_bias, asked
        )
        return dict(zip(("x", "norm_weight", "norm_bias"), grads, strict=True))
    unit, inverse = statistics
    along = grad * unit
    grad_weight = along.sum(0)
    if weight is not None:
        grad, along = grad * weight, along.mul_(weight)
    return {"x": torch.addcmul(grad, unit, along.mean(1, keepdim=True), value=-1) * inverse, "norm_weight": grad_weight}


def _drop(x: Tensor, seeds: Tensor | None, p: float, span: slice) -> Tensor:
    return x if seeds is None else seeded_dropout(x, seeds[span], seeds[-x.shape[1] :], p)


def _scale_branch(operands: Projection, branch: Tensor, span: slice) -> Tensor:
    branch = _drop(branch, operands.seeds, operands.dropout_p, span)
    return branch if operands.row_scale is None else (branch * operands.row_scale[span]).to(branch.dtype)


def _branch(operands: Projection, span: slice) -> tuple[Tensor, Tensor]:
    """The first product, and what is added to the residual."""
    out = hidden = _linear(_normed(operands, operands.x[span])[0], operands.weight, operands.bias)
    if operands.out_weight is not None:
        active = apply(ACTIVATIONS[operands.activation][0], hidden)
        active = _drop(active, operands.hidden_seeds, operands.hidden_dropout_p, span)
        out = _linear(active, operands.out_weight, operands.out_bias)
    return hidden, _scale_branch(operands, out, span)


def forward(operands: Projection, results: list[Tensor | None]) -> None:
    operands, residual = _cast(operands), operands.x if operands.adds_input else operands.residual
    kept, pieces = results[0], [piece for piece in results[1:] if piece is not None]

    if operands.x.shape[0] <= MIN_ROWS:  # One slice, so nothing has to be copied.
        hidden, out = _branch(operands, slice(None))
        out = out if residual is None else residual + out
        parts = [out] if len(pieces) == 1 else out.chunk(len(pieces), 1)
        results[:] = None if kept is None else hidden, *[part.detach() for part in parts]  # A view cannot be changed.
        return

    def work(spans: list[slice]) -> None:
        for span in spans:
            hidden, out = _branch(operands, span)
            if kept is not None:
                kept[span] = hidden
            if residual is not None:
                torch.add(residual[span], out, out=pieces[0][span])
            else:
                torch.split_with_sizes_copy(
                    out, [pieces[0].shape[1]] * len(pieces), 1, out=[each[span] for each in pieces]
                )

    _on_threads(work, operands)


def backward(operands: Projection, hidden: Tensor | None, grad_pieces: list[Tensor], wanted: list[str]) -> Gradients:
    operands, grad_x = _cast(operands), empty(operands.x.shape, operands.x)

    def one_slice(span: slice) -> dict[str, Tensor]:
        x, (activation, slope), grads = operands.x[span], ACTIVATIONS[operands.activation], {}
        grad_out = (
            grad_pieces[0][span] if len(grad_pieces) == 1 else torch.cat([piece[span] for piece in grad_pieces], 1)
        )
        grad, (normed, *statistics) = (
            _scale_branch(operands, grad_out.to(operands.weight.dtype), span),
            _normed(operands, x),
        )
        if operands.out_weight is not None:
            before = _linear(normed, operands.weight, operands.bias) if hidden is None else hidden[span]
            dropout = operands.hidden_seeds, operands.hidden_dropout_p, span
            active = _drop(apply(activation, before), *dropout)
            grads = _linear_backward(grad, active, operands.out_weight, "out_weight", wanted)
            grad = apply(slope, _drop(grads["x"], *dropout), before)
        grads |= _linear_backward(grad, normed, operands.weight, "weight", wanted)
        if statistics:
            grads |= _norm_backward(operands, grads["x"], x, statistics, wanted)
        grad = grads["x"].to(x.dtype)
        if operands.adds_input:
            torch.add(grad, grad_out, out=grad_x[span])
        else:
            grad_x[span] = grad
        return {name: grads[name] for name in wanted if name != "x"}

    def add(totals: dict[str, Tensor], parts: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: total.to(precise_dtype(total)).add_(parts[name]) for name, total in totals.items()}

    return {"x": grad_x, **reduce(add, _on_threads(lambda spans: reduce(add, map(one_slice, spans)), operands))}
