"""Outputs and gradients against `torch_pointcloud`, `torch.nn` and PyG, with checkpoints loaded strictly."""

import math

import pytest
import torch
from torch import nn

import pointgraph as pg
from tests.reference import DIM, HEADS, close, randomised, same_with_gradients

B, S, T = 2, 7, 5
assert B == HEADS  # A mask with its axes confused would still broadcast.


@pytest.fixture
def pointcloud():
    return pytest.importorskip("torch_pointcloud.layers")


def agree(ours, theirs, inputs, *arguments, **keywords):
    ours.load_state_dict(randomised(theirs).state_dict(), strict=True)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    names = [name for name, _ in theirs.named_parameters()]
    wrt = [[*inputs, *map(module.get_parameter, names)] for module in (ours, theirs)]
    same_with_gradients(ours(*arguments, **keywords), theirs(*arguments, **keywords), *wrt)


def padding(length):
    return torch.arange(length) >= torch.tensor([[length], [3]])


def bool_mask(*shape):
    mask = torch.rand(shape) < 0.4
    mask[..., 0] = False
    return mask


@pytest.mark.parametrize("shape", [None, (S,), (S, S), (HEADS, S, S), (B, 1, S, S), (B, 1, 1, S), (B, HEADS, S, S)])
@pytest.mark.parametrize("name", ["Attention", "TransformerBlock"])
def test_vit_layers(pointcloud, name, shape):
    x, mask = torch.randn(B, S, DIM), None if shape is None else torch.randn(shape)
    ours, theirs = (getattr(package, name)(DIM, HEADS, qkv_bias=True, qk_scale=0.2) for package in (pg, pointcloud))
    agree(ours, theirs, [x] if mask is None else [x, mask], x, mask)


@pytest.mark.parametrize(
    "options", [{}, {"mlp_ratio": 1.7, "act": "leaky_relu", "act_kwargs": {"negative_slope": 0.3}}]
)
def test_block_options(pointcloud, options):
    x = torch.randn(B, S, DIM)
    agree(*(package.TransformerBlock(DIM, HEADS, **options) for package in (pg, pointcloud)), [x], x)


@pytest.mark.parametrize("norm_first", [True, False])
def test_detr_encoder_layer(pointcloud, norm_first):
    src, pos = torch.randn(S, B, DIM), torch.randn(S, B, DIM)
    layers = (
        package.TransformerEncoderLayer(DIM, HEADS, 24, 0.0, norm_first=norm_first) for package in (pg, pointcloud)
    )
    agree(*layers, [src, pos], src, bool_mask(B * HEADS, S, S), padding(S), pos)


@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize("pos_in_value", [True, False])
def test_detr_decoder_layer(pointcloud, norm_first, pos_in_value):
    tgt, query_pos, memory, pos = (torch.randn(length, B, DIM) for length in (T, T, S, S))
    options = {"norm_first": norm_first, "pos_in_value": pos_in_value}
    layers = (package.TransformerDecoderLayer(DIM, HEADS, 24, 0.0, **options) for package in (pg, pointcloud))
    keywords = {"pos": pos, "query_pos": query_pos, "memory_key_padding_mask": padding(S)}
    agree(*layers, [tgt, query_pos, memory, pos], tgt, memory, **keywords)


SETTINGS = [
    {"norm_first": False, "batch_first": False},
    {"norm_first": True, "batch_first": True, "bias": False, "layer_norm_eps": 1e-2},
]


def tokens(length, settings):
    return torch.randn(B, length, DIM) if settings["batch_first"] else torch.randn(length, B, DIM)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("kind", ["bool", "per head", "float"])
def test_torch_encoder_layer(settings, kind):
    src, mask, key_padding = tokens(S, settings), bool_mask(S, S), padding(S)
    if kind == "per head":
        mask = bool_mask(B * HEADS, S, S)
    if kind == "float":
        mask, key_padding = torch.randn(S, S), torch.randn(B, S).masked_fill(key_padding, -math.inf)
    layers = (package.TransformerEncoderLayer(DIM, HEADS, 24, 0.0, **settings) for package in (pg, nn))
    agree(*layers, [src, mask] if kind == "float" else [src], src, mask, key_padding)


@pytest.mark.parametrize("settings", SETTINGS)
def test_torch_decoder_layer(settings):
    tgt, memory = tokens(T, settings), tokens(S, settings)
    masks = {"tgt_mask": bool_mask(T, T), "memory_mask": bool_mask(B * HEADS, T, S)}
    masks |= {"tgt_key_padding_mask": padding(T), "memory_key_padding_mask": padding(S)}
    layers = (package.TransformerDecoderLayer(DIM, HEADS, 24, 0.0, **settings) for package in (pg, nn))
    agree(*layers, [tgt, memory], tgt, memory, **masks)


def test_an_asymmetric_bool_mask_and_the_weights_equal_multihead_attention():
    ours, theirs = pg.Attention(DIM, HEADS, qkv_bias=True), nn.MultiheadAttention(DIM, HEADS, batch_first=True)
    ours.load_state_dict(dict(zip(ours.state_dict(), randomised(theirs).state_dict().values(), strict=True)))
    x, mask = torch.randn(B, S, DIM), bool_mask(S, S)
    expected = theirs(x, x, x, padding(S), attn_mask=mask, average_attn_weights=False)
    actual = ours(x, mask, key_padding_mask=padding(S), return_attention_weights=True)
    close(actual[0], expected[0])
    close(actual[1], expected[1])


@pytest.mark.parametrize("settings", SETTINGS)
def test_stacks_of_torch_templates(settings):
    def load(ours, theirs):
        ours.load_state_dict({k.removeprefix("layers."): v for k, v in randomised(theirs).state_dict().items()})

    src, tgt, mask = tokens(S, settings), tokens(T, settings), bool_mask(S, S)
    template = nn.TransformerEncoderLayer(DIM, HEADS, 24, 0.0, "gelu", **settings)
    ours = pg.TransformerEncoder(template, 3, nn.LayerNorm(DIM))
    theirs = nn.TransformerEncoder(template, 3, nn.LayerNorm(DIM), enable_nested_tensor=False)
    load(ours, theirs)
    close(ours(src, mask, padding(S)), theirs(src, mask, padding(S)))

    template = nn.TransformerDecoderLayer(DIM, HEADS, 24, 0.0, nn.Tanh(), **settings)
    ours, theirs = (package.TransformerDecoder(template, 2, nn.LayerNorm(DIM)) for package in (pg, nn))
    for layer in theirs.layers:
        layer.activation = nn.Tanh()  # Torch's own copies fall back to ReLU.
    load(ours, theirs)
    close(ours(tgt, src, memory_key_padding_mask=padding(S)), theirs(tgt, src, memory_key_padding_mask=padding(S)))
