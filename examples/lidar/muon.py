"""The Muon optimiser: momentum with each matrix's step made orthogonal. It needs far fewer steps than Adam.

`torch.optim.Muon` works in bfloat16, one matrix at a time, which is slow on a CPU without that type.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_QUINTIC = 3.4445, -4.775, 2.0315  # Five rounds of it take singular values close to 1.


def orthogonalised(matrices: Tensor) -> Tensor:
    """`(B, m, n)` matrices with their singular vectors kept and their singular values levelled."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2]), x, beta=_QUINTIC[0])
    return x


class Muon(torch.optim.Optimizer):
    """Its steps are scaled to the size of AdamW's, so the two take similar rates."""

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            grads = torch.stack([matrix.grad for matrix in matrices])
            momentum = self.state[matrices[0]].setdefault("momentum", torch.zeros_like(grads))
            momentum.lerp_(grads, 1 - _MOMENTUM)
            for matrix, update in zip(matrices, orthogonalised(grads.lerp_(momentum, _MOMENTUM)), strict=True):
                matrix.mul_(1 - rate * group["weight_decay"]).sub_(update, alpha=0.2 * rate * max(matrix.shape) ** 0.5)
