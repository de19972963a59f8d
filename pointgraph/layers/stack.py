"""What the encoder and decoder stacks share."""

import copy
from typing import Any

from torch import nn

from pointgraph.checks import check_count
from pointgraph.layers.chain import apply_chain
from pointgraph.layers.resolvers import Spec, make_norm, norm_part, reset
from pointgraph.tokens import Tokens


def from_torch(template: nn.TransformerEncoderLayer | nn.TransformerDecoderLayer, kind: type[nn.Module]) -> Any:
    """Our `kind` of layer, with the settings, device and dtype of a `torch.nn` one."""
    if type(template).forward not in (nn.TransformerEncoderLayer.forward, nn.TransformerDecoderLayer.forward):
        raise TypeError(f"{type(template).__name__} overrides `forward`, which a stack cannot carry over")
    attention, weight = template.self_attn, template.linear1.weight
    layer: Any = kind(
        attention.embed_dim, attention.num_heads, template.linear1.out_features, attention.dropout,
        act=template.activation, norm_first=template.norm_first, batch_first=attention.batch_first,
        bias=template.linear1.bias is not None,
    )  # fmt: skip
    for name, module in template.named_children():
        if name.startswith(("norm", "dropout")):
            setattr(layer, name, copy.deepcopy(module))
    return layer.to(weight.device, weight.dtype)


class Stack(nn.Module):
    """Fresh layers with a template's settings, registered as `"0"`, `"1"`, ..., and a final `norm`."""

    def __init__(self, template: nn.Module, dim: int, num_layers: int, norm: Spec) -> None:
        super().__init__()
        self.num_layers = check_count("num_layers", num_layers)
        for index in range(num_layers):
            layer = copy.deepcopy(template).train()
            reset(layer)
            self.add_module(str(index), layer)
        self.norm: Any = norm if norm is None or isinstance(norm, nn.Module) else make_norm(norm, dim, None)

    @property
    def layers(self) -> list[Any]:
        """The layers, in order."""
        return [getattr(self, str(index)) for index in range(self.num_layers)]

    def reset_parameters(self) -> None:
        """Initialise every layer, and the norm, afresh."""
        reset(*self.children())

    def _normed(self, x: Any, tokens: Tokens) -> Any:
        return (
            x if self.norm is None else tokens.restore(apply_chain(tokens.rows(x), norm_part(self.norm, tokens))[0], x)
        )

    def extra_repr(self) -> str:
        norm = "None" if self.norm is None else type(self.norm).__name__
        return f"layer={type(self.layers[0]).__name__}, num_layers={self.num_layers}, norm={norm}"
