import copy
import math
import pickle

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch_geometric.utils import to_dense_batch

import pointgraph as pg
from pointgraph.functional import attention
from tests import reference
from tests.reference import close, ragged


def windows(pattern, count):
    """The sets of rows that attend to each other, read off the attention itself."""
    reach = attention(torch.zeros(count, 1, 1), torch.zeros(count, 1, 1), torch.eye(count)[:, None], pattern)[:, 0] > 0
    assert reach.equal(reach.t()) and reach.diagonal().all()
    return {frozenset(row.nonzero()[:, 0].tolist()) for row in reach}


def test_attention_mask_values():
    mask = pg.attention_mask(torch.tensor([[0, 0, 2, 1], [2, 2, 2, 1]]), torch.tensor([0, 1, 0]), batch_size=3)
    shut = -math.inf
    close(mask[:, 0], torch.tensor([[[shut, shut], [math.log(2), 0]], [[0, shut], [shut, 0]], [[0, shut], [shut, 0]]]))


def test_attention_mask_is_safe_in_torchs_own_attention():
    x, pos, batch = ragged([9, 4])
    edge_index = pg.knn_graph(pos, 3, batch, loop=True)
    dense, real = to_dense_batch(x.double(), batch)
    out = scaled_dot_product_attention(*[dense[:, None]] * 3, pg.attention_mask(edge_index, batch, dtype=torch.float64))
    close(out[:, 0][real], reference.attention(*[x[:, None]] * 3, edge_index)[0][:, 0], 1e-12)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_pattern_is_immune_to_later_changes(dtype):
    x, pos, batch = ragged([6, 5])
    heads, edge_index = [x.view(11, 2, 8).requires_grad_()] * 3, reference.random_edges(batch).to(dtype)
    expected = [
        reference.attention(*heads, edges)[0] for edges in (edge_index.long().clone(), reference.all_pairs(batch))
    ]
    patterns = pg.Graph(edge_index, 11, batch), pg.Global()(pos, batch)
    for tensor in edge_index, batch, patterns[0].edge_index:
        tensor.fill_(10**9)
    for pattern, wanted in zip(patterns, expected, strict=True):
        for backend in "fused", "padded":
            with pg.attention_backend(backend):
                reference.same_with_gradients(attention(*heads, pattern), wanted, heads[:1])


@pytest.mark.parametrize("neighborhood", [pg.KNN(3), pg.Window(3), pg.Global()], ids=str)
def test_patterns_copy_pickle_and_move(neighborhood, device):
    x, pos, batch = ragged([6, 5], shuffle=True)
    heads, pattern = [x.view(11, 2, 8)] * 3, neighborhood(pos, batch)
    for other in copy.deepcopy(pattern), pickle.loads(pickle.dumps(pattern)), pattern.to("cpu").to(device):
        close(attention(*heads, other), attention(*heads, pattern))


def test_a_pattern_first_used_in_inference_mode_still_trains():
    x, pos, batch = ragged([6, 5], shuffle=True)
    heads = [x.view(11, 2, 8).requires_grad_()] * 3
    for pattern in pg.KNN(3)(pos, batch), pg.Global()(pos, batch):
        for backend in "padded", "fused", "scatter":
            with pg.attention_backend(backend):
                with torch.inference_mode():
                    attention(*heads, pattern)
                assert torch.autograd.grad(attention(*heads, pattern).sum(), heads[0])[0].isfinite().all()


@pytest.mark.parametrize("order", ["hilbert", "z", "hilbert-trans", "z-trans"])
@pytest.mark.parametrize(("shift", "cuts"), [(False, [8, 16]), (True, [4, 12, 20])])
def test_windows_are_runs_along_each_clouds_own_curve(order, shift, cuts):
    _, pos, batch = ragged([21, 0, 3], shuffle=True)
    expected = set()
    for cloud in 0, 2:
        rows = (batch == cloud).nonzero()[:, 0]
        runs = rows[pg.curve_order(pos[rows], order=order)].tensor_split(cuts)
        expected |= {frozenset(run.tolist()) for run in runs if len(run)}
    assert windows(pg.Window(8, order, shift)(pos, batch), 24) == expected


def test_windows_ignore_scale_and_origin_even_on_a_survey_grid():
    pos = torch.randint(17, (300, 3)).double() * 0.01
    expected = windows(pg.Window(16)(pos), 300)
    assert windows(pg.Window(16)(pos * 1e6), 300) == windows(pg.Window(16)(pos + 6e6), 300) == expected


def test_dense_points_and_integer_coordinates():
    pos = torch.randint(50, (2, 9, 3))
    expected = pg.knn_graph(pos.view(18, 3).float(), 3, torch.arange(18) // 9, loop=True)
    assert pg.KNN(3)(pos).edge_index.equal(expected)
