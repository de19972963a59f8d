import pytest
import torch

from pointgraph.ops.casts import cast_together


def test_casting_together_keeps_values_and_gradients():
    tensors = torch.randn(5, 3, requires_grad=True), None, torch.randn(4), torch.randn(2).half().requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
        first, absent, frozen, same = cast_together(torch.float16, *tensors)
        (grad,) = torch.autograd.grad(first.square().sum(), tensors[0], create_graph=True)
    assert first.equal(tensors[0].half()) and absent is None and not frozen.requires_grad and same is tensors[3]
    assert grad.equal(2 * first.float()) and torch.autograd.grad(grad.sum(), tensors[0])[0].eq(2).all()
