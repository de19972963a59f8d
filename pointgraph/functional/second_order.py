"""Second derivatives for kernels, whose own backward is not differentiable."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def differentiable_grads(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A backward under `create_graph`: run `function`, the plain equivalent of a kernel, and differentiate that."""
    if not torch.is_grad_enabled():  # Batched or traced gradients, which have no memory for a kernel to read.
        with torch.enable_grad():
            return [grad if grad is None else grad.detach() for grad in differentiable_grads(function, inputs, grads)]
    # Fresh aliases keep apart the gradients of a tensor that was passed twice.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    wanted = [tensor for tensor in aliases if tensor is not None and tensor.requires_grad]
    pairs = [
        (output, grad.to(output.dtype))
        for output, grad in zip(function(*aliases), grads, strict=True)
        if output is not None and grad is not None and output.requires_grad
    ]
    outputs, upstream = [output for output, _ in pairs], [grad for _, grad in pairs]
    found = iter(torch.autograd.grad(outputs, wanted, upstream, create_graph=True, allow_unused=True))
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in aliases]
