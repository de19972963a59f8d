"""GELU for a number of rows that changes at every step."""

from torch import Tensor, nn

from pointgraph.modes import is_eager_cpu
from pointgraph.ops.steps import ROW_STEP


class GELU(nn.GELU):
    """`nn.GELU`, without the code that torch compiles and keeps for each new shape, which makes memory creep up."""

    def forward(self, input: Tensor) -> Tensor:
        if is_eager_cpu(input) and input.dim() == 2 and len(input) % ROW_STEP:
            return super().forward(input.t()).t()  # Only contiguous input goes to oneDNN.
        return super().forward(input)
