"""Learning rates and weight decay for fine-tuning."""

from torch import nn

from pointgraph.models.backbone import Backbone
from pointgraph.runtime.checks import check_length, check_probability, check_scale, describe


def parameter_groups(
    model: nn.Module, lr: float, layer_decay: float = 1.0, weight_decay: float = 0.0
) -> list[dict[str, object]]:
    """An optimizer's groups of the parameters that are not frozen, from the head to the stem.

    Args:
        model: A backbone, or a module that holds one, such as a wrapper. What lies outside it counts as the head.
        lr: The head's learning rate.
        layer_decay: Multiplies the rate once for each block away from the head, and once more for the stem. A
            projection between stages goes with the block that it feeds.
        weight_decay: For matrices and kernels. Norms, biases and layer scales get none.

    Example:
        >>> from pointgraph import PointEncoder
        >>> groups = parameter_groups(PointEncoder(4, 3, 0.1, (16, 32), depths=1), lr=1.0, layer_decay=0.5)
        >>> sorted({group["lr"] for group in groups})
        [0.125, 0.25, 0.5, 1.0]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a module, got {describe(model)}")
    lr, layer_decay = check_length("lr", lr), check_probability("layer_decay", layer_decay)
    if check_scale("weight_decay", weight_decay) < 0:
        raise ValueError(f"`weight_decay` must not be negative, got {weight_decay}")
    distances = {} if layer_decay == 1 else _distances_from_head(model)
    members: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            members.setdefault((distances.get(parameter, 0), parameter.dim() > 1), []).append(parameter)
    return [
        {"params": members[distance, decays], "lr": lr * layer_decay**distance, "weight_decay": weight_decay * decays}
        for distance, decays in sorted(members)
    ]


def _distances_from_head(model: nn.Module) -> dict[nn.Parameter, int]:
    backbones = [module for module in model.modules() if isinstance(module, Backbone)]
    if not backbones:
        raise ValueError(f"`layer_decay` needs a backbone's order of blocks, but {type(model).__name__} holds none")
    distances: dict[nn.Parameter, int] = {}
    for backbone in backbones:  # A U-Net comes before its encoder, and decides.
        distance = 0
        for step in reversed(list(backbone._steps())):
            distance += step.counts
            for parameter in nn.ModuleList(step.modules).parameters():
                distances.setdefault(parameter, distance)
    return distances
