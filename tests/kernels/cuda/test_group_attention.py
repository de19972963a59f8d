import math

import pytest
import torch

import pointgraph as pg
from pointgraph.functional import attention
from pointgraph.inputs.clouds import Clouds
from pointgraph.ops.attention.dispatch import attend
from pointgraph.ops.attention.request import Request
from pointgraph.patterns.groups import groups_between
from tests import reference
from tests.reference import all_pairs, close, gradients, ragged, same_with_gradients

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]


@pytest.fixture(autouse=True)
def on_our_kernel(monkeypatch):
    monkeypatch.setattr("pointgraph.ops.attention.dispatch._candidates", lambda _: [pg.ops.attention.fused_groups])
    monkeypatch.delattr("pointgraph.ops.attention.dispatch._attend_as_graph")


def clouds(batch, count):
    return Clouds(batch, len(batch), batch.device, count)


@pytest.mark.parametrize("size", [1, 16, 24, 128])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 4e-3)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_ragged_clouds(size, dtype, tolerance, shuffle):
    _, pos, batch = ragged([70, 0, 1, 64, 5], shuffle)
    packed = torch.randn(140, 3, 2, size, dtype=dtype, requires_grad=True)
    out = attention(*packed.unbind(1), pg.Global()(pos, batch))
    same_with_gradients(out, reference.attention(*packed.unbind(1), all_pairs(batch))[0], [packed], tolerance=tolerance)


def test_windows():
    _, pos, batch = ragged([40, 3, 0, 29], shuffle=True)
    tensors, windows = (
        [torch.randn(72, 2, 8, requires_grad=True) for _ in range(3)],
        pg.Window(16, shift=True)(pos, batch),
    )
    same_with_gradients(
        attention(*tensors, windows), reference.attention(*tensors, all_pairs(windows.windows.batch))[0], tensors
    )


@pytest.mark.parametrize("shape", [(4, 2, 70, 66), (1, 1, 70, 66), (4, 1, 1, 66)])
def test_masks_and_padding_between_two_sets_of_clouds(shape):
    (_, _, batch), (_, _, key_batch) = ragged([70, 2, 0, 5], True), ragged([9, 0, 3, 66], True)
    tensors = [torch.randn(count, 2, 8, requires_grad=True) for count in (77, 78, 78)]
    mask, key_bias = (
        torch.randn(size).masked_fill(torch.rand(size) < 0.3, -math.inf).requires_grad_() for size in (shape, (78,))
    )
    out = attend(
        Request(*tensors, groups_between(clouds(batch, 4), clouds(key_batch, 4), mask), 0.3, key_bias=key_bias)
    ).out
    source, target = edge_index = all_pairs(key_batch, batch)
    ranks, key_ranks = ((ids[:, None] == ids).tril().sum(1) - 1 for ids in (batch, key_batch))
    bias = mask.expand(4, 2, 70, 66)[batch[target], :, ranks[target], key_ranks[source]] + key_bias[source, None]
    same_with_gradients(out, reference.attention(*tensors, edge_index, bias, 0.3)[0], [*tensors, mask, key_bias])


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_is_that_of_the_plain_definition(p):
    _, pos, batch = ragged([70, 9], shuffle=True)
    query, key = (torch.randn(79, 2, 8, requires_grad=True) for _ in range(2))
    value = torch.ones(79, 2, 8, requires_grad=True)
    out = attention(query, key, value, pg.Global()(pos, batch), dropout_p=p)
    assert out.mean().item() == pytest.approx(float(p < 1), abs=0.05) and (p == 1 or out.std() > 0.05)
    plain = torch.autograd.grad(out.sum(), [query, key, value], create_graph=True)
    close((plain[2] * value).sum(), out.sum())
    for ours, theirs in zip(torch.autograd.grad(out.sum(), [query, key, value]), plain, strict=True):
        close(ours, theirs)


def test_float16_logits_past_its_range():
    query, key, value = torch.randn(3, 20, 2, 8).half()
    close(
        attention(query * 300, key * 300, value, None),
        reference.attention(query * 300, key * 300, value, all_pairs(torch.zeros(20)))[0],
        2e-3,
    )


@pytest.mark.parametrize(("targets", "sources"), [(0, 3), (3, 0)])
def test_an_empty_side(targets, sources):
    tensors = [torch.randn(count, 2, 8, requires_grad=True) for count in (targets, sources, sources)]
    out = attention(*tensors, None)
    assert not any(tensor.any() for tensor in (out, *gradients(out, tensors)))
