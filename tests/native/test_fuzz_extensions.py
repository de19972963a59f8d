"""As `test_fuzz.py`, for two clouds, groups, edge values, long searches and whole models."""

import math

import torch
from hypothesis import example, given
from hypothesis import strategies as st

import pointgraph as pg
from tests import reference
from tests.damage import DAMAGE, attempt, backends, damages, seeds, sizes
from tests.reference import DIM, HEADS, all_pairs, nearest, ragged, random_edges, same_with_gradients

encodings = st.sampled_from([None, "rope", "relative", "distance"])


def agrees_without_kernels(call):
    """Other tests tie the plain definitions to the oracles."""
    if (out := attempt(call)) is not None:
        with pg.disable_kernels():
            torch.testing.assert_close(out, call(), equal_nan=True, atol=1e-3, rtol=1e-3)


@given(
    sizes,
    sizes,
    st.sampled_from([pg.KNN(3), pg.Radius(0.5, 4), pg.Radius(0.5, smooth=True)]),
    encodings,
    st.integers(0, 5),
    damages,
    seeds,
)
def test_cross_attention_with_one_damaged_argument(sources, targets, neighborhood, encoding, victim, damage, seed):
    torch.manual_seed(seed)
    block = pg.CrossAttentionBlock(DIM, HEADS, neighborhood=neighborhood, pos_encoding=encoding)
    given = [*ragged(sources, shuffle=True), *ragged(targets, shuffle=True)]
    given[victim] = DAMAGE[damage](given[victim])
    x, pos, batch = zip(given[:3], given[3:], strict=True)
    agrees_without_kernels(lambda: block(x, batch=batch, pos=pos))


@given(sizes, st.sampled_from(["bias", "edge_shift", "pos"]), encodings, st.sampled_from([None, 0.7]), damages, seeds)
def test_edge_values_with_one_damaged_argument(sizes, victim, encoding, cutoff, damage, seed):
    torch.manual_seed(seed)
    (x, pos, batch), block = ragged(sizes, shuffle=True), pg.TransformerBlock(DIM, HEADS, pos_encoding=encoding)
    graph = pg.Graph(random_edges(batch), len(x), batch, cutoff=cutoff)
    given = {"bias": torch.randn(graph.num_edges, HEADS), "edge_shift": torch.randn(graph.num_edges, 3) / 9, "pos": pos}
    given[victim] = DAMAGE[damage](given[victim])
    agrees_without_kernels(lambda: block(x, graph, batch, **given))


@given(sizes, st.sampled_from(["ids", "batch"]), damages, backends, seeds)
@example([3], "ids", "sparse", "fused", 0)
def test_groups_with_one_damaged_argument(sizes, victim, damage, backend, seed):
    torch.manual_seed(seed)
    (x, _, batch), block = ragged(sizes, shuffle=True), pg.TransformerBlock(DIM, HEADS)
    given = {"ids": torch.randint(-2, 3, batch.shape), "batch": batch}
    ids, batch = (given | {victim: DAMAGE[damage](given[victim])}).values()
    with pg.attention_backend(backend):
        out = attempt(lambda: block(x.requires_grad_(), pg.Groups(ids, batch)))
    if out is not None:
        edges = all_pairs(ids.flatten())
        edges = edges if batch is None else edges[:, batch[edges[0]] == batch[edges[1]]]
        same_with_gradients(out, reference.block(block, x, edges), [x], tolerance=1e-4)


@given(
    st.integers(0, 700),
    st.integers(0, 40),
    st.sampled_from([1, 3, 7, 20, 70]),
    st.integers(1, 800),
    st.sampled_from([1, 4, 10**6]),
    st.sampled_from([0, 1e4]),
    st.sampled_from([math.inf, 0.8]),
    seeds,
)
def test_searches_of_any_width_and_length(count, queries, dims, k, levels, origin, reach, seed):
    """Whole numbers make ties, and keep the oracle's sums exact."""
    torch.manual_seed(seed)
    x, y = (torch.randint(levels + 1, (rows, dims)).float() + origin for rows in (count, queries))
    r = math.inf if reach == math.inf else math.ceil(reach * levels * (dims / 6) ** 0.5)
    edges = pg.knn(x, y, k) if r == math.inf else pg.radius(x, y, r, max_num_neighbors=k)
    assert edges.equal(nearest(x, y, k, r=r))


@given(sizes, st.sampled_from(["unet", "ptv3", "sonata", "utonia"]), st.integers(0, 2), damages, st.booleans(), seeds)
def test_a_backbone_with_one_damaged_argument(sizes, kind, victim, damage, prepares, seed):
    torch.manual_seed(seed)
    stages = {"channels": (6, 12), "depths": 1, "head_size": 6}
    if kind == "unet":
        model = pg.PointUNet(DIM, 3, 0.2, **stages, offsets=True).eval()
    else:
        model = pg.PointTransformerV3(DIM, 3, 0.2, **stages, decoder_channels=(6,), patch_size=8, variant=kind).eval()
    given = list(ragged(sizes, shuffle=True))
    given[victim] = DAMAGE[damage](given[victim])
    x, pos, batch = given
    agrees_without_kernels(lambda: model(x, hierarchy=model.prepare(pos, batch)) if prepares else model(x, pos, batch))
