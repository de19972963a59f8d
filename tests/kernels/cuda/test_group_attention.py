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
from tests.accelerator import as_accelerator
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
def test_dropout_is_that_of_the_plain_definition(p, splits):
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


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that run, and their constants."""
    from pointgraph.kernels.cuda import launch

    calls, start = [], launch.launch

    def listed(kernel, *arguments, **options):
        calls.append((kernel.__name__, arguments[-1]))
        start(kernel, *arguments, **options)

    monkeypatch.setattr(launch, "launch", listed)
    return calls


@pytest.fixture(params=[False, True], ids=["whole", "split"])
def splits(request, monkeypatch):
    """Whether even these few rows are shared out."""
    if request.param:
        monkeypatch.setattr("pointgraph.kernels.cuda.group_attention._LEAST_SHARE", 16)
    return request.param


def test_long_groups_with_ragged_tails(launched):
    _, pos, batch = ragged([128, 193], shuffle=True)
    tensors = [torch.randn(321, 1, 16, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    out = attention(*tensors, pg.Global()(pos, batch))
    same_with_gradients(out, reference.attention(*tensors, all_pairs(batch))[0], tensors, tolerance=4e-3)
    assert [(shape.own, shape.is_bare) for _, shape in launched[-3:]] == [(128, True)] * 3


@pytest.mark.parametrize("scale", [0.0, -0.4, 1e-60])
def test_scales_that_are_not_positive(scale):
    tensors = [torch.randn(70, 1, 8, requires_grad=True) for _ in range(3)]
    expected = reference.attention(*tensors, all_pairs(torch.zeros(70)), scale=scale)[0]
    same_with_gradients(attention(*tensors, None, scale=scale), expected, tensors)


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_whose_rounding_would_overflow_an_exponential(sign, splits):
    """They are near 1e9, where float32 has steps of 64. Products of these whole numbers are exact."""
    query = torch.full((70, 1, 1), sign * 2.0**15, dtype=torch.float16)
    key = (2**15 + 32 * torch.randperm(70)).half()[:, None, None]
    value = torch.randn(70, 1, 1, dtype=torch.float16, requires_grad=True)
    expected = reference.attention(query, key, value, all_pairs(torch.zeros(70)), scale=0.7)[0]
    out = attention(query.requires_grad_(), key.requires_grad_(), value, None, scale=0.7)
    same_with_gradients(out, expected, [value], tolerance=4e-3)
    assert all(grad.isfinite().all() for grad in gradients(out, [query, key]))


def test_products_of_minus_infinity(splits):
    """The first cloud has no other, and the second has only them in its first tile."""
    batch, key = torch.arange(2).repeat_interleave(70), torch.randn(140, 1, 1)
    key[:135] = -math.inf
    query, value = torch.rand(140, 1, 1) + 1, torch.randn(140, 1, 1, requires_grad=True)
    out = attention(query, key, value, pg.Global()(torch.rand(140, 3), batch))
    assert not out[:70].any()
    expected = reference.attention(query[70:], key[135:], value[135:], all_pairs(batch[135:], batch[70:]))[0]
    same_with_gradients(out[70:], expected, [value])


@pytest.mark.parametrize("has_terms", [False, True])
@pytest.mark.parametrize("few_are_queries", [True, False])
def test_a_few_rows_share_out_the_other_side(has_terms, few_are_queries, launched, monkeypatch):
    monkeypatch.setattr("pointgraph.kernels.cuda.group_attention._LEAST_SHARE", 24)
    few, many = ragged([3, 2, 0], True)[2], ragged([140, 0, 9], True)[2]
    batch, key_batch = (few, many) if few_are_queries else (many, few)
    tensors = [torch.randn(len(ids), 2, 8, requires_grad=True) for ids in (batch, key_batch, key_batch)]
    key_bias, edge_index = torch.randn(len(key_batch), requires_grad=True), all_pairs(key_batch, batch)
    groups = groups_between(clouds(batch, 3), clouds(key_batch, 3))
    out = attend(Request(*tensors, groups, 0.3, key_bias=key_bias if has_terms else None)).out
    expected = reference.attention(*tensors, edge_index, key_bias[edge_index[0], None] if has_terms else None, 0.3)[0]
    same_with_gradients(out, expected, [*tensors, key_bias])
    joins = [name for name, _ in launched if name in ("_join_splits", "_add_up")]
    assert joins == (["_join_splits", "_add_up"] if few_are_queries else ["_add_up"] * 2)


@pytest.mark.parametrize("has_terms", [False, True])
def test_borrowed_keys_are_read_in_place(has_terms, splits):
    sizes, size = [75, 0, 9, 70, 139], 70
    batch = ragged(sizes, shuffle=True)[2]
    patches = pg.CurvePatches(size)(torch.randint(99, (len(batch), 3)), batch)
    order, pairs = patches.queries.layout.order, []
    for rows in order.split(sizes):
        for first in range(0, len(rows), size):
            pairs.append(torch.cartesian_prod(rows[: first + size][-size:], rows[first : first + size]).t())
    edge_index, tensors = torch.cat(pairs, 1), [torch.randn(len(batch), 1, 8, requires_grad=True) for _ in range(3)]
    key_bias = torch.randn(len(batch), requires_grad=True)
    with as_accelerator() as cost:
        out = attend(Request(*tensors, patches, 0.3, key_bias=key_bias if has_terms else None)).out
    expected = reference.attention(*tensors, edge_index, key_bias[edge_index[0], None] if has_terms else None, 0.3)[0]
    same_with_gradients(out, expected, [*tensors, key_bias])
    assert cost.launches == ["_forward", "_join_splits"][: 1 + splits] and cost.waits == []


@pytest.mark.parametrize(("targets", "sources"), [(0, 3), (3, 0)])
def test_an_empty_side(targets, sources):
    tensors = [torch.randn(count, 2, 8, requires_grad=True) for count in (targets, sources, sources)]
    out = attention(*tensors, None)
    assert not any(tensor.any() for tensor in (out, *gradients(out, tensors)))
