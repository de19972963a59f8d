import math
from contextlib import nullcontext

import pytest
import torch

import pointgraph as pg
from pointgraph.functional import attention
from tests import reference
from tests.reference import all_pairs, close, ragged, random_edges, same_with_gradients, saved_bytes

BACKENDS = ["fused", "scatter", "padded"]
slow = pytest.mark.slow
SHAPES = [
    (2, 8),
    (3, 5),
    *(pytest.param(*shape, marks=slow) for shape in [(1, 1), (4, 24), (5, 64), (20, 2), (1, 200)]),
]


def heads(targets, sources=None, h=2, d=8, dtype=torch.float32):
    sources = targets if sources is None else sources
    return [torch.randn(count, h, d, dtype=dtype, requires_grad=True) for count in (targets, sources, sources)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("h", "d"), SHAPES)
def test_bipartite_graph_with_bias_and_any_degree(backend, h, d):
    target = torch.repeat_interleave(torch.tensor([0, 1, 3, 16, 17, 300, 0]))
    edge_index = torch.stack([torch.randint(40, target.shape), target])[:, torch.randperm(len(target))]
    tensors, bias = heads(7, 40, h, d), torch.randn(len(target), h, requires_grad=True)
    with pg.attention_backend(backend):
        out = attention(*tensors, pg.Graph(edge_index, (40, 7)), bias=bias)
    same_with_gradients(out, reference.attention(*tensors, edge_index, bias)[0], [*tensors, bias])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("h", "d"), SHAPES)
def test_whole_clouds(backend, h, d):
    _, pos, batch = ragged([0, 1, 33, 0, 70, 8, 9], shuffle=True)
    tensors = heads(len(batch), h=h, d=d)
    with pg.attention_backend(backend):
        out = attention(*tensors, pg.Global()(pos, batch))
    same_with_gradients(out, reference.attention(*tensors, all_pairs(batch))[0], tensors)


def test_a_cloud_larger_than_one_work_item():
    tensors = heads(1100, 700)
    query, key, value = (tensor.double().transpose(0, 1) for tensor in tensors)
    expected = ((query @ key.mT / 8**0.5).softmax(2) @ value).transpose(0, 1)
    same_with_gradients(attention(*tensors, None), expected, tensors)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("scale", [None, 0.0, -0.7])
def test_float64_is_exact(backend, graph, scale):
    _, pos, batch = ragged([5, 9])
    tensors, edge_index = heads(14, dtype=torch.float64), random_edges(batch) if graph else all_pairs(batch)
    with pg.attention_backend(backend):
        out = attention(*tensors, edge_index if graph else pg.Global()(pos, batch), scale=scale)
    same_with_gradients(out, reference.attention(*tensors, edge_index, scale=scale)[0], tensors, tolerance=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_constant_values_come_back_at_any_degree(backend):
    target = torch.repeat_interleave(torch.tensor([1, 3, 10]))
    query, key, value = heads(3, 14)
    with pg.attention_backend(backend):
        out = attention(query, key, torch.full_like(value, 7), torch.stack([torch.arange(14), target]))
    close(out, torch.full_like(out, 7))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_query_whose_edges_are_all_shut_gets_zeros(backend):
    tensors, edge_index = heads(3), torch.tensor([[0, 1, 1, 2], [0, 0, 1, 1]])
    bias = torch.tensor([-math.inf, -math.inf, -math.inf, 0.5], requires_grad=True)
    with pg.attention_backend(backend):
        out = attention(*tensors, edge_index, bias=bias)
    assert not out[0].any()
    same_with_gradients(out, reference.attention(*tensors, edge_index, bias[:, None])[0], [*tensors, bias])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("targets", "sources"), [(0, 0), (0, 3), (3, 0)])
@pytest.mark.parametrize("graph", [True, False])
def test_nothing_to_attend_to(backend, targets, sources, graph):
    tensors = heads(targets, sources)
    with pg.attention_backend(backend):
        out = attention(*tensors, torch.empty(2, 0, dtype=torch.long) if graph else None)
    assert out.shape == (targets, 2, 8)
    assert not any(tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), tensors)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("graph", [True, False])
def test_float16_logits_past_its_range(backend, graph):
    query, key, value = (tensor.detach().half() for tensor in heads(12))
    query, key, edge_index = query * 300, key * 300, all_pairs(torch.zeros(12))
    assert (query.float() * key.float()).sum(2).max() > 65504
    with pg.attention_backend(backend):
        out = attention(query, key, value, edge_index if graph else None)
    close(out, reference.attention(query, key, value, edge_index)[0], 2e-3)


@pytest.mark.parametrize("graph", [True, False])
def test_bfloat16_is_rounded_once(graph):
    tensors, edge_index = heads(40, dtype=torch.bfloat16), all_pairs(torch.zeros(40))
    out = attention(*tensors, edge_index if graph else None)
    assert out.dtype == torch.bfloat16
    same_with_gradients(out, reference.attention(*tensors, edge_index)[0], tensors, tolerance=2**-7)


@pytest.mark.parametrize("graph", [True, False])
def test_nan_stays_visible(graph):
    query, key, value = (tensor.detach() for tensor in heads(4))
    query[1, 0, 0] = math.nan
    out = attention(query, key, value, all_pairs(torch.zeros(4)) if graph else None)
    assert out.isnan().any(2).nonzero().tolist() == [[1, 0]]


def test_dropout_is_the_same_on_both_graph_back_ends():
    tensors, edge_index, results = heads(20), random_edges(torch.zeros(20), count=200), []
    for backend in "fused", "scatter":
        torch.manual_seed(1)
        with pg.attention_backend(backend):
            results.append(attention(*tensors, edge_index, dropout_p=0.4))
    same_with_gradients(*results, tensors)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_drops_its_share_and_keeps_the_mean(backend):
    query, key, value = heads(2000)
    with pg.attention_backend(backend):
        out = attention(query, key, torch.ones_like(value), torch.arange(2000).repeat(2, 1), dropout_p=0.25).detach()
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    close(out[out != 0], torch.full_like(out[out != 0], 4 / 3))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(1, 2, 70, 150), (70, 150), (2, 1, 150), (70, 1)])
def test_dense_masks_over_several_tiles(backend, shape):
    tensors, edge_index = heads(70, 150), all_pairs(torch.zeros(150), torch.zeros(70))
    mask = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]).masked_fill(torch.rand(shape) < 0.3, -math.inf)
    bias = mask.expand(1, 2, 70, 150)[0, :, edge_index[1], edge_index[0]].t()
    with pg.attention_backend(backend):
        out = attention(*tensors, mask)
    same_with_gradients(out, reference.attention(*tensors, edge_index, bias)[0], tensors)


@pytest.mark.parametrize("create_graph", [False, True])
def test_dropout_on_whole_clouds_has_the_gradients_of_what_it_dropped(create_graph, device):
    if device.type != "cpu":
        pytest.skip("torch's own kernels draw by shape, so one seed does not reveal the pairs")
    _, pos, batch = ragged([70, 0, 3, 40], shuffle=True)
    tensors, pattern, (source, target) = heads(113), pg.Global()(pos, batch), all_pairs(batch)

    def seeded(*tensors):
        torch.manual_seed(1)
        return attention(*tensors, pattern, dropout_p=0.3)

    # With equal logits, one-hot values show which pairs were kept, eight keys at a time.
    blank, one_hot = torch.zeros(113, 2, 8), torch.eye(113, 120)[:, None].expand(-1, 2, -1)
    kept = torch.cat([seeded(blank, blank, part) for part in one_hot.split(8, 2)], 2)[target, :, source] > 0
    weights = reference.attention(*tensors, torch.stack([source, target]))[1] * kept / 0.7
    expected = blank.double().index_add(0, target, weights[:, :, None] * tensors[2][source])
    close(out := seeded(*tensors), expected)
    grads = [torch.autograd.grad(each.sin().sum(), tensors, create_graph=create_graph) for each in (out, expected)]
    close(*map(torch.stack, grads))


def test_dropped_pairs_are_independent():
    blank, one_hot = torch.zeros(4000, 2, 8), torch.eye(8)[:, None].expand(-1, 2, -1)
    kept = (attention(blank.repeat(10, 1, 1), blank[:8], one_hot, None, dropout_p=0.5) > 0).flatten(1) * 2.0 - 1
    close(kept.mean(0), torch.zeros(16), 0.025)  # Five standard errors, here and below.
    close(kept.t() @ kept / len(kept), torch.eye(16), 0.025)
    rectangles = kept[1:, 1:] * kept[:-1, 1:] * kept[1:, :-1] * kept[:-1, :-1]
    close(rectangles.mean(0), torch.zeros(15), 0.025)


@pytest.mark.parametrize("graph", [True, False])
def test_dropping_everything_gives_zeros(graph):
    tensors = heads(9)
    out = attention(*tensors, all_pairs(torch.zeros(9)) if graph else None, dropout_p=1.0)
    assert not any(tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), tensors)))


@pytest.mark.parametrize("graph", [True, False])
def test_strided_and_shared_inputs(graph):
    packed = torch.randn(8, 2, 30, requires_grad=True)
    query = key = packed.permute(2, 1, 0)
    value, edge_index = query[:1].expand(30, -1, -1), all_pairs(torch.zeros(30))
    out = attention(query, key, value, edge_index if graph else None)
    same_with_gradients(out, reference.attention(query, key, value, edge_index)[0], [packed])


def test_values_of_another_size():
    query, key, _ = heads(9)
    value, edge_index = torch.randn(9, 2, 3), all_pairs(torch.zeros(9))
    for pattern in edge_index, None:
        close(attention(query, key, value, pattern), reference.attention(query, key, value, edge_index)[0])
    with pg.attention_backend("fused"), pytest.raises(ValueError, match=r"'fused'.*differ in size"):
        attention(query, key, value, edge_index)


def test_saved_memory_follows_edges_times_heads():
    def saved(points, k):
        tensors, graph = heads(points, h=2, d=8), pg.KNN(k)(torch.rand(points, 3))
        return saved_bytes(lambda: attention(*tensors, graph))

    assert saved(500, 64) - saved(500, 16) == (500 * 48 * 2 * 4 if torch.empty(0).is_cpu else 0)
    assert saved(1000, 16) == 2 * saved(500, 16)


@pytest.mark.parametrize("backend", [None, "padded"])
def test_one_large_cloud_does_not_pad_the_small_ones(backend):
    def saved(sizes):
        _, pos, batch = ragged(sizes)
        tensors = heads(len(batch))
        with pg.attention_backend(backend) if backend else nullcontext():
            return saved_bytes(lambda: attention(*tensors, pg.Global()(pos, batch)))

    assert saved([4096] + [8] * 63) < 1.2 * saved([4096])


def test_a_mask_that_broadcasts_over_the_keys_is_not_written_out():
    tensors = heads(2000)
    assert saved_bytes(lambda: attention(*tensors, torch.zeros(2000, 1))) < 2000 * 2000


def test_seventy_thousand_windows():
    tensors = [tensor.detach() for tensor in heads(140_000)]
    pos = torch.arange(140_000.0)[:, None]
    query, key, value = (tensor.double().view(-1, 2, 2, 8).transpose(1, 2) for tensor in tensors)
    expected = ((query @ key.mT / 8**0.5).softmax(3) @ value).transpose(1, 2).flatten(0, 1)
    for backend in "fused", "padded":
        with pg.attention_backend(backend):
            close(attention(*tensors, pg.Window(2)(pos)), expected)


def test_the_forced_back_end_is_restored_after_an_error():
    query, key, _ = heads(3)
    arguments = query, key, torch.ones(3, 2, 1), torch.tensor([[0], [1]])
    with pytest.raises(ValueError, match="cannot serve"), pg.attention_backend("fused"):
        attention(*arguments)
    assert attention(*arguments)[:, 0, 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-2)])
def test_borrowed_keys_are_not_copied(dtype, tolerance):
    """On a line, runs along the curve are runs of rows. Each is enough work for a task of its own."""
    count, size = 700, 256
    patches, rows = pg.CurvePatches(size)(torch.arange(count)[:, None] * torch.tensor([0, 0, 1])), torch.arange(count)
    pairs = [torch.cartesian_prod(rows[: own[-1] + 1][-size:], own) for own in rows.split(size)]
    allowed, tensors = torch.zeros(count, count, dtype=torch.bool), heads(count, dtype=dtype)
    allowed[torch.cat(pairs).flip(1).unbind(1)] = True
    by_head = [tensor.double().transpose(0, 1) for tensor in tensors]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, allowed).transpose(0, 1)
    same_with_gradients(attention(*tensors, patches), expected, tensors, tolerance=tolerance)
    key = tensors[1]
    kept = saved_bytes(lambda: attention(key, key, key, patches))
    assert kept <= 2 * key.nbytes + count * 2 * 2 * 4  # The input, the output and the statistics.
