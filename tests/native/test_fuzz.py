"""Any call gives the reference's answer or a clear error. `make fuzz` runs these at length, with bounds checks."""

import math

import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch_geometric.data import Data

import pointgraph as pg
from pointgraph.functional import attention
from tests import cases, reference
from tests.damage import DAMAGE, attempt, backends, damages, seeds, sizes
from tests.reference import DIM, all_pairs, close, nearest, ragged, random_edges, same_with_gradients
from tests.voxels import dense_convolution, occupied


@given(sizes, st.sampled_from([(2, 8), (3, 5)]), st.booleans(), st.integers(0, 200), backends, st.booleans(), seeds)
def test_attention(sizes, shape, double, num_edges, backend, graph, seed):
    torch.manual_seed(seed)
    _, pos, batch = ragged(sizes, shuffle=True)
    dtype = torch.float64 if double else torch.float32
    tensors = [torch.randn(len(batch), *shape, dtype=dtype, requires_grad=True) for _ in range(3)]
    edge_index, bias, pattern = all_pairs(batch), None, pg.Global()(pos, batch)
    if graph:
        edge_index = random_edges(batch, count=num_edges)
        bias = torch.randn(edge_index.shape[1], shape[0], dtype=dtype)
        bias, pattern = bias.masked_fill(bias > 0.5, -math.inf), pg.Graph(edge_index, len(batch), batch)
    with pg.attention_backend(backend):
        out = attention(*tensors, pattern, bias=bias)
    same_with_gradients(
        out, reference.attention(*tensors, edge_index, bias)[0], tensors, tolerance=1e-11 if double else 1e-4
    )


@given(sizes, st.sampled_from(["x", "batch", "edge_index"]), damages, st.booleans(), seeds)
def test_a_block_with_one_damaged_argument(sizes, victim, damage, as_data, seed):
    torch.manual_seed(seed)
    x, _, batch = ragged(sizes, shuffle=True)
    block, given = cases.block(), {"x": x, "batch": batch, "edge_index": random_edges(batch)}
    given[victim] = DAMAGE[damage](given[victim])
    out = attempt(lambda: block(Data(**given)).x if as_data else block(**given))
    if out is None:
        return
    x, batch, edges = given.values()
    edges = all_pairs(torch.zeros(len(x)) if batch is None else batch) if edges is None else edges.long()
    assert not edges.numel() or (edges.min() >= 0 and (batch is None or batch[edges[0]].equal(batch[edges[1]])))
    torch.testing.assert_close(out, reference.block(block, x, edges).float(), equal_nan=True, atol=1e-4, rtol=1e-4)


@given(st.sampled_from(cases.ALL), st.integers(0, 9), damages, seeds)
@example("unet-ragged", 0, "float64", 0)
@example("block-relative", 1, "missing", 0)
def test_any_layer_with_one_damaged_argument(name, victim, damage, seed):
    """What is accepted must agree with the plain tensor operations, which the tests above tie to the reference."""
    torch.manual_seed(seed)
    case = cases.make(name)
    given = {"x": case.x.detach(), **case.keywords}
    module = getattr(case.module, "layer", case.module)
    if given.pop("sizes", None) and name.startswith("encoder_layer"):
        return
    tensors = [key for key, value in given.items() if torch.is_tensor(value)]
    victim = tensors[victim % len(tensors)]
    given[victim] = DAMAGE[damage](given[victim])
    x = given.pop("x")
    out = attempt(lambda: module(x, **given))
    if out is not None and damage != "nan":
        with pg.attention_backend("scatter"):
            close(out, module(x, **given), 1e-3)


@given(
    sizes,
    st.sampled_from(["x", "batch"]),
    damages,
    st.integers(-1, 50),
    st.sampled_from([None, 0.0, 1.5, math.inf]),
    seeds,
)
def test_searches_with_one_damaged_argument(sizes, victim, damage, k, r, seed):
    torch.manual_seed(seed)
    _, pos, batch = ragged(sizes, shuffle=True)
    given = {"x": (pos * 4).floor(), "batch": batch}
    x, batch = (given | {victim: DAMAGE[damage](given[victim])}).values()
    edges = attempt(lambda: pg.knn_graph(x, k, batch) if r is None else pg.radius_graph(x, r, batch, False, k))
    if edges is not None:
        points = x[:, None] if x.dim() == 1 else x
        assert edges.equal(nearest(points, points, k, batch, batch, math.inf if r is None else r, False).flip(0))


@given(sizes, st.sampled_from(["pos", "batch"]), damages, st.integers(0, 6), seeds)
def test_sampling_and_pooling_with_one_damaged_argument(sizes, victim, damage, count, seed):
    torch.manual_seed(seed)
    x, pos, batch = ragged(sizes, shuffle=True)
    given = {"pos": (pos * 3).floor(), "batch": batch}
    pos, batch = (given | {victim: DAMAGE[damage](given[victim])}).values()
    if (rows := attempt(lambda: pg.fps(pos, batch, num_samples=count))) is not None:
        cloud_sizes = torch.tensor([len(pos)]) if batch is None else batch.unique(return_counts=True)[1]
        assert len(rows.unique()) == len(rows) == cloud_sizes.clamp(max=count).sum()
    if (order := attempt(lambda: pg.curve_order(pos, batch))) is not None:
        assert order.sort().values.equal(torch.arange(len(pos)))
    if (pooled := attempt(lambda: pg.VoxelPool(0.5, "sum")(x, pos, batch))) is not None:
        close(pooled.x, torch.zeros(len(pooled.x), DIM).index_add(0, pooled.inverse, x))
        close(pooled.unpool(pooled.pos), pos if pos.dim() == 2 else pos[:, None])


@given(sizes, st.integers(1, 140), st.integers(1, 140), st.sampled_from([1, 3, 5]), seeds)
def test_convolution(sizes, inputs, outputs, size, seed):
    torch.manual_seed(seed)
    conv, (cells, batch) = pg.VoxelConv(inputs, outputs, size), occupied([1, *sizes], side=4)
    x = torch.randn(len(cells), inputs, requires_grad=True)
    right = dense_convolution(x, cells, batch, conv.weight, conv.bias)
    same_with_gradients(conv(x, cells, batch), right, [x, *conv.parameters()], tolerance=1e-4)


@given(sizes, st.sampled_from(["x", "cells", "batch"]), damages, seeds)
def test_a_convolution_with_one_damaged_argument(sizes, victim, damage, seed):
    torch.manual_seed(seed)
    conv, (cells, batch) = pg.VoxelConv(4, 3), occupied([1, *sizes], side=4)
    given = {"x": torch.randn(len(cells), 4), "cells": cells + 2, "batch": batch}
    given[victim] = DAMAGE[damage](given[victim])
    if (out := attempt(lambda: conv(**given))) is None:
        return
    if victim == "cells" and damage == "huge":  # No voxel has a neighbour.
        given |= {"cells": cells * 2}
    right = dense_convolution(*given.values(), conv.weight, conv.bias)
    torch.testing.assert_close(out, right.float(), equal_nan=True, atol=1e-4, rtol=1e-4)
