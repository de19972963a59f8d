import math

import pytest
import torch
from torch import nn

import pointgraph as pg
from pointgraph.models.ptv3.stages import ConvBlock

BUILDERS = {
    "encoder": lambda: pg.PointEncoder(4, 3, 0.1, (16, 32), (1, 2)),
    "unet": lambda: pg.PointUNet(4, 3, 0.1, (16, 16, 32), 1, layer_scale=0.1),
    "volt": lambda: pg.Volt(4, 3, 0.1, 32, 2, 8, head_size=16, stride=2),
    "ptv3": lambda: pg.PointTransformerV3(4, 3, 0.1, (16, 16, 32), (1, 2, 1), (16, 16), 1),
    "litept": lambda: pg.PointTransformerV3(
        4, 3, 0.1, (18, 18), 2, (18,), variant="litept", blocks=("conv", "attention")
    ),
}


def settings(model, groups):
    """Each parameter's blocks from the head, under a rate of 1 that halves, and its weight decay."""
    found = {each: (-math.log2(group["lr"]), group["weight_decay"]) for group in groups for each in group["params"]}
    assert len(found) == sum(len(group["params"]) for group in groups)
    return {name: found[each] for name, each in model.named_parameters() if each in found}


@pytest.mark.parametrize("name", BUILDERS)
def test_rates_fall_for_each_block_in_the_order_in_which_they_run(name):
    model, called = BUILDERS[name](), []
    for path, module in model.named_modules():
        if isinstance(module, pg.TransformerBlock) or (name == "litept" and isinstance(module, ConvBlock)):
            module.register_forward_hook(lambda *_, path=path: called.append(path))
    model(torch.randn(50, 4), torch.rand(50, 3))
    found = settings(model, torch.optim.AdamW(pg.parameter_groups(model, 1.0, 0.5, 0.1)).param_groups)
    assert found.keys() == dict(model.named_parameters()).keys()
    for distance, path in enumerate(["head", *reversed(called)]):
        assert {found[key][0] for key in found if key.startswith(f"{path}.")} == {distance}
    assert next(found[key][0] for key in found if "stem." in key or "0.entry." in key) == len(called) + 1
    for path, module in model.named_modules():
        for key, _ in module.named_parameters(path, recurse=False):
            is_exempt = "Norm" in type(module).__name__ or key.endswith(("bias", "gamma"))
            assert found[key][1] == (0 if is_exempt else 0.1), key


def test_a_projection_and_a_convolution_go_with_their_block():
    found = settings(model := BUILDERS["ptv3"](), pg.parameter_groups(model, 1.0, 0.5))
    keys = "entry.linear.weight", "convs.0.conv.weight", "blocks.0.attn.qkv.weight"
    assert {found[f"encoder.1.{key}"][0] for key in keys} == {5}


def test_frozen_parameters_are_left_out_and_what_lies_outside_counts_as_the_head():
    model = nn.ModuleDict({"backbone": BUILDERS["encoder"](), "extra": nn.Linear(3, 3)})
    model.backbone.stages.requires_grad_(False)
    found = settings(model, pg.parameter_groups(model, 1.0, 0.5))
    assert found["extra.weight"][0] == 0 and found["backbone.stem.weight"][0] == 4
    assert not any("stages" in key for key in found)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((0,), "lr"), ((1, 1.5), "layer_decay"), ((1, 1, -1), "weight_decay"), ((1, 0.5), "holds none")],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        pg.parameter_groups(nn.Linear(1, 1), *arguments)
