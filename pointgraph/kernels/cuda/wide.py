"""A wide linear or MLP: cuBLAS's matmuls, with one epilogue kernel for all that lies before, between or after them.

The first result holds the weights as autocast narrows them, and then an MLP's hidden layer without its bias.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pointgraph.kernels.cuda import epilogue
from pointgraph.kernels.cuda.epilogue import Settings, Steps, Targets
from pointgraph.kernels.cuda.launch import packed, strided
from pointgraph.kernels.memory import joined
from pointgraph.kernels.operands import Gradients, Projection, Results

SAVED = (0,)
VECTORS = "norm_weight", "norm_bias", "bias", "out_bias"
"""The parameters whose gradients are sums over the rows."""
_ALIGNMENT = 128  # In elements, as cuBLAS likes its matrices.


def serves(operands: Projection) -> bool:
    """Whether this saves a launch. A compiler fuses these steps for itself."""
    x = operands.x
    if torch.compiler.is_compiling() or x.dtype not in epilogue.DTYPES or x.shape[1] > epilogue.MAX_WIDTH:
        return False
    is_bare = operands.norm_eps is None and operands.out_weight is None and not _has_epilogue(operands)
    is_splittable = operands.pieces == 1 or (operands.out_weight is None and not _has_epilogue(operands))
    return is_splittable and (operands.cast is not None or not is_bare)


def joint_size(*likes: Tensor | None) -> int:
    """The elements of a buffer that `split` can cut into tensors like these."""
    return sum([-(-like.numel() // _ALIGNMENT) * _ALIGNMENT for like in likes if like is not None])


def split(buffer: Tensor, first: Tensor, second: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Two tensors of these shapes, one after the other at the start of `buffer`."""
    buffer = buffer.contiguous()
    return _part(buffer, 0, first.shape), None if second is None else _part(buffer, joint_size(first), second.shape)


def narrow(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    """Copy each source that is there into its target, all in one launch."""
    torch._foreach_copy_([each for each in targets if each is not None], [each for each in sources if each is not None])


def weight_gradient(grad: Tensor | None, x: Tensor, operands: Projection) -> Tensor:
    """`grad.T @ x`, in the type of the weights."""
    assert grad is not None
    with torch._C._DisableAutocast():
        return grad.t() @ x if operands.cast is None else torch.mm(grad.t(), x, out_dtype=operands.weight.dtype)


def _part(buffer: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    return buffer[start : start + math.prod(shape)].view(shape)


def _has_epilogue(operands: Projection) -> bool:
    has_residual = operands.adds_input or operands.residual is not None
    return has_residual or operands.row_scale is not None or operands.dropout_p > 0


def _kept(operands: Projection, buffer: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The two weights in the type of the matmuls, and an MLP's hidden layer."""
    weight, out_weight, start = operands.weight, operands.out_weight, 0
    if buffer is None:
        return weight, out_weight, None
    if operands.cast is not None:
        (weight, out_weight), start = split(buffer, weight, out_weight), joint_size(weight, out_weight)
    shape = operands.x.shape[0], weight.shape[0]
    return weight, out_weight, None if out_weight is None else _part(buffer.contiguous(), start, shape)


def _prologue(operands: Projection) -> tuple[Steps, Settings] | None:
    """The norm and the cast before the first matmul, if there is either."""
    if operands.norm_eps is None and operands.cast in (None, operands.x.dtype):
        return None
    steps = Steps(strided(operands.x), None, packed(operands.norm_weight), packed(operands.norm_bias))
    return steps, Settings(operands.norm_eps, operands.centres)


def _between(operands: Projection, hidden: Tensor) -> tuple[Steps, Settings]:
    steps = Steps(hidden, packed(operands.bias), seeds=operands.hidden_seeds)
    return steps, Settings(activation=operands.activation, dropout_p=operands.hidden_dropout_p)


def allocate(operands: Projection) -> Results:
    """Several pieces are the columns of one matrix."""
    x, dtype, buffer = operands.x, operands.cast or operands.x.dtype, None
    size = 0 if operands.cast is None else joint_size(operands.weight, operands.out_weight)
    if operands.cast is not None or operands.out_weight is not None:
        hidden = 0 if operands.out_weight is None else x.shape[0] * operands.weight.shape[0]
        buffer = x.new_empty(size + hidden, dtype=dtype)
    if operands.pieces == 1:
        return [buffer, operands.allocate()[1]]
    whole = x.new_empty(x.shape[0], operands.width, dtype=dtype)
    return [buffer, *[piece.detach() for piece in whole.chunk(operands.pieces, dim=1)]]  # Autograd refuses views.


def forward(operands: Projection, results: Results) -> None:
    x, dtype, out = operands.x, operands.cast or operands.x.dtype, joined(results[1:])  # type: ignore[arg-type]
    (weight, out_weight, hidden), bias = _kept(operands, results[0]), operands.bias
    assert out is not None
    is_direct = out_weight is None and not _has_epilogue(operands)
    if operands.cast is not None:
        own_bias = bias if is_direct else None
        bias = bias if own_bias is None else torch.empty_like(own_bias, dtype=dtype)
        narrow([weight, out_weight, bias if is_direct else None], [operands.weight, operands.out_weight, own_bias])
    if prologue := _prologue(operands):
        epilogue.run(*prologue, None, x := x.new_empty(x.shape, dtype=dtype))

    with torch._C._DisableAutocast():
        if is_direct:
            torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)
            return
        if hidden is not None and out_weight is not None:
            torch.mm(x, weight.t(), out=hidden)
            epilogue.run(*_between(operands, hidden), None, x := torch.empty_like(hidden))
            weight, bias = out_weight, operands.out_bias
        branch = x @ weight.t()
    steps = Steps(branch, packed(bias), seeds=operands.seeds, row_scale=packed(operands.row_scale))
    residual = operands.x if operands.adds_input else operands.residual
    epilogue.run(steps, Settings(dropout_p=operands.dropout_p), packed(residual), out)


def backward(operands: Projection, saved: Results, grad_results: Results, wanted: list[str]) -> Gradients:
    x, dtype, pieces = (
        operands.x,
        operands.cast or operands.x.dtype,
        [*map(strided, operands.grad_pieces(grad_results))],
    )
    (weight, out_weight, hidden), count, grads = _kept(operands, saved[0]), operands.x.shape[0], {}
    sizes = {name: getattr(operands, name).shape[0] for name in VECTORS if name in wanted}
    all_sums = x.new_empty(-(-count // epilogue.ROWS), sum(sizes.values()), dtype=torch.float32)
    sums = dict(zip(sizes, all_sums.split_with_sizes([*sizes.values()], 1), strict=True))

    # Attention leaves the gradients of queries, keys and values side by side, so they often need no copy.
    is_unchanged = pieces[0].dtype is dtype and operands.seeds is None and operands.row_scale is None
    whole, last_sums = joined(pieces) if is_unchanged else None, sums.get("bias" if hidden is None else "out_bias")
    grad = x.new_empty(count, operands.width, dtype=dtype) if whole is None else whole
    if whole is None or last_sums is not None:
        steps = Steps(None, seeds=operands.seeds, row_scale=packed(operands.row_scale))
        targets = Targets(grad if whole is None else None, bias_sums=last_sums)
        epilogue.run_backward(steps, Settings(dropout_p=operands.dropout_p), pieces, targets)

    with torch._C._DisableAutocast():
        if hidden is not None and out_weight is not None:
            branch, grad = grad, grad @ out_weight
            active = torch.empty_like(hidden) if "out_weight" in wanted else None
            epilogue.run_backward(*_between(operands, hidden), [grad], Targets(grad, active, sums.get("bias")))
            if active is not None:
                grads["out_weight"] = weight_gradient(branch, active, operands)
            del branch, active
        grads["x"], source = grad @ weight, x

    addend = pieces[0].contiguous() if operands.adds_input else None
    if (prologue := _prologue(operands)) is not None:
        source, grad_normed, grads["x"] = torch.empty_like(grads["x"]), grads["x"], x.new_empty(x.shape)
        result = source if "weight" in wanted else None
        targets = Targets(grads["x"], result, None, sums.get("norm_weight"), sums.get("norm_bias"))
        epilogue.run_backward(*prologue, [grad_normed], targets, addend)
    elif addend is not None:
        grads["x"] += addend
    if "weight" in wanted:
        grads["weight"] = weight_gradient(grad, source, operands)
    return grads | dict(zip(sizes, all_sums.sum(0).split_with_sizes([*sizes.values()]) if sizes else (), strict=True))
