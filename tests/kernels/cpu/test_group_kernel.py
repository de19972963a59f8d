"""The group kernel where its tiles, blocks and tasks end, against float64."""

import math

import pytest
import torch

from pointgraph.functional import attention
from pointgraph.kernels.cpu.group_attention import _KEY_BLOCK
from tests.reference import close, same_with_gradients

KEYS = 2 * _KEY_BLOCK + 5


def heads(queries, keys=KEYS):
    return [torch.randn(count, 2, 8, requires_grad=True) for count in (queries, keys, keys)]


def exact(tensors, mask=0):
    query, key, value = (tensor.double().transpose(0, 1) for tensor in tensors)
    return ((query @ key.mT / 8**0.5 + mask).softmax(2) @ value).transpose(0, 1)


def test_a_mask_over_several_blocks():
    tensors, mask = heads(37), torch.randn(37, KEYS).masked_fill(torch.rand(37, KEYS) < 0.3, -math.inf)
    mask[:5, :_KEY_BLOCK] = -math.inf
    same_with_gradients(attention(*tensors, mask.requires_grad_()), exact(tensors, mask), [*tensors, mask])


@pytest.mark.parametrize("rows", [1, 3])
def test_the_extreme_finite_masks_stay_finite(rows):
    tensors, mask = heads(3), torch.full((rows, KEYS), torch.finfo().min)
    close(attention(*tensors, mask), tensors[2].mean(0).expand(3, -1, -1))
    mask[:, -2] = torch.finfo().max
    close(attention(*tensors, mask), tensors[2][-2].expand(3, -1, -1))


@pytest.mark.parametrize("place", [0, 7, KEYS - 1])
def test_one_logit_far_above_the_rest(place):
    query, key, value = (tensor.detach() for tensor in heads(3))
    key[place] = 1e3
    close(attention(query.abs(), key, value, None), value[place].expand(3, -1, -1))


def test_results_do_not_depend_on_the_threads(device):
    if device.type != "cpu":
        pytest.skip("about a CPU kernel")
    tensors, before, results = heads(1100, 300), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            out = attention(*tensors, None)
            results.append([out, *torch.autograd.grad(out.square().sum(), tensors)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
