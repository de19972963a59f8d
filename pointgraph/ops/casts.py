"""Casting several tensors in one launch."""

import torch
from torch import Tensor

from pointgraph.kernels.operation import AutogradContext
from pointgraph.runtime.modes import is_transformed, is_watched
from pointgraph.runtime.operators import ORDINARY_TENSORS


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        results = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
        torch._foreach_copy_(results, tensors)
        pairs = zip(results, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*[result for result, is_needed in pairs if not is_needed])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: AutogradContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *cast_together(ctx.dtype, *grads)


def cast_together(dtype: torch.dtype, *tensors: Tensor | None) -> list[Tensor | None]:
    """Each tensor in `dtype`. Ordinary ones of one other type take one launch, and so do their gradients."""
    results = [*tensors]
    places = [place for place, tensor in enumerate(tensors) if tensor is not None and tensor.dtype is not dtype]
    sources = [tensor for tensor in tensors if tensor is not None and tensor.dtype is not dtype]
    are_alike = all(type(each) in ORDINARY_TENSORS and each.dtype is sources[0].dtype for each in sources)
    is_joint = len(sources) > 1 and are_alike and not sources[0].is_cpu and not is_watched() and not is_transformed()
    is_joint = is_joint and all(map(torch._C._has_storage, sources))
    casts = _Cast.apply(dtype, *sources) if is_joint else [each.to(dtype) for each in sources]
    for place, result in zip(places, casts, strict=True):
        results[place] = result
    return results
