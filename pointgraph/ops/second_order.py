"""Second derivatives for kernels, whose own backward is not differentiable."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def differentiable_grads(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A backward in plain operations: run `function`, the plain equivalent of a kernel, and differentiate that."""
    with torch.enable_grad():
        # Fresh aliases keep apart the gradients of a tensor that was passed twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        results = function(*aliases)
    wanted = [tensor for tensor in aliases if tensor is not None and tensor.requires_grad]
    pairs = [
        (output, grad.to(output.dtype))
        for output, grad in zip(results, grads, strict=True)
        if output is not None and grad is not None and output.requires_grad
    ]
    outputs, upstream = [output for output, _ in pairs], [grad for _, grad in pairs]
    found = iter(
        torch.autograd.grad(outputs, wanted, upstream, create_graph=torch.is_grad_enabled(), allow_unused=True)
    )
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in aliases]
