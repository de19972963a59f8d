import inspect
import math
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

import pointgraph as pg
from tests.reference import close, nearest, ragged

sizes = st.lists(st.integers(0, 70), min_size=1, max_size=4)


def cloud(sizes, dims, on_grid, dtype):
    """Points on a coarse grid are full of ties and duplicates."""
    _, _, batch = ragged(sizes, shuffle=True)
    return (torch.randint(4, (len(batch), dims)) if on_grid else torch.randn(len(batch), dims)).to(dtype), batch


points = st.tuples(st.sampled_from([1, 2, 3, 64]), st.booleans(), st.sampled_from([torch.float32, torch.float64]))


@given(sizes, points, st.integers(1, 80), st.booleans(), st.integers(0, 999))
def test_graphs_equal_brute_force(sizes, kind, k, loop, seed):
    torch.manual_seed(seed)
    x, batch = cloud(sizes, *kind)
    r = 2.0 if kind[0] < 64 else 12.0
    assert pg.knn_graph(x, k, batch, loop).equal(nearest(x, x, k, batch, batch, loop=loop).flip(0))
    for cap in k, None:
        expected = nearest(x, x, cap, batch, batch, r, loop)
        assert pg.radius_graph(x, r, batch, loop, cap, flow="target_to_source").equal(expected)


@given(sizes, sizes, points, st.integers(1, 80), st.integers(0, 999))
def test_queries_equal_brute_force(sizes, query_sizes, kind, k, seed):
    torch.manual_seed(seed)
    (x, batch_x), (y, batch_y) = cloud(sizes, *kind), cloud(query_sizes, *kind)
    assert pg.knn(x, y, k, batch_x, batch_y).equal(nearest(x, y, k, batch_x, batch_y))
    assert pg.radius(x, y, 2.0, batch_x, batch_y, k).equal(nearest(x, y, k, batch_x, batch_y, 2.0))


def test_identical_points():
    edge_index = pg.knn_graph(torch.zeros(10, 3), 3)
    assert edge_index.shape == (2, 30) and (edge_index[0] != edge_index[1]).all()
    assert pg.knn_graph(torch.zeros(10, 3), 3, loop=True)[0, ::3].tolist() == list(range(10))


def test_a_capped_radius_keeps_the_nearest():
    x, centre = torch.rand(512, 2), torch.full((1, 2), 0.5)
    assert pg.radius(x, centre, 0.5, max_num_neighbors=128)[1].equal((x - centre).double().norm(dim=1).argsort()[:128])


def test_the_cap_is_never_passed():
    corners = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    assert pg.radius_graph(corners, 10, max_num_neighbors=1).tolist() == [[1, 0, 0, 1], [0, 1, 2, 3]]


@pytest.mark.parametrize("k", [128, 10**12])
def test_large_k(k):
    x = torch.randn(300, 3)
    assert pg.knn_graph(x, k, loop=True).equal(nearest(x, x, min(k, 300), loop=True).flip(0))


def test_scale_origin_and_autocast_change_nothing(device):
    x = torch.rand(500, 3)
    expected = pg.knn_graph(x, 8)
    for moved in x.double() * 1e6, x.double() + 6e6, x * 2.0**80, x * 2.0**-80:
        assert pg.knn_graph(moved, 8).equal(expected)
    with torch.autocast(device.type, torch.bfloat16):
        assert pg.knn_graph(x, 8).equal(expected)


def test_float64_tells_apart_what_float32_cannot():
    x = torch.tensor([[1 + 1e-12], [-1.0]], dtype=torch.float64)
    assert pg.knn(x, torch.zeros(1, 1, dtype=torch.float64), 1)[1].tolist() == [1]


def test_cosine():
    x, y = torch.randn(50, 8).double() * torch.rand(50, 1), torch.randn(9, 8).double()
    x[3] = 0
    similarity = torch.nn.functional.cosine_similarity(y[:, None], x, dim=2)
    assert pg.knn(x, y, 50, cosine=True)[1].equal(similarity.argsort(descending=True).flatten())


def test_a_pile_of_duplicates_is_not_quadratic():
    edge_index = pg.knn_graph(torch.zeros(1_000_000, 3), 4, loop=True)  # Brute force would take an hour.
    assert edge_index[:, -4:].tolist() == [[999_999, 0, 1, 2], [999_999] * 4]


@pytest.mark.parametrize("name", ["sweep", "room", None])
def test_large_scans_equal_scipy(name, request):
    x = (
        np.load(request.getfixturevalue("scans") / f"scans/{name}.npy")
        if name
        else np.random.default_rng(0).random((40_000, 3))
    )
    pos = torch.as_tensor(x).double()
    source, target = pg.knn_graph(torch.as_tensor(x), 16, loop=True)
    close((pos[source] - pos[target]).norm(dim=1).view(-1, 16), torch.as_tensor(KDTree(x).query(x, 16)[0]), 1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pg.knn_graph(x, 2),
        lambda x: pg.radius(x[:1], x, 1.0),
        pg.fps,
        pg.curve_order,
        lambda x: pg.VoxelPool(1)(x, x),
    ],
)
def test_non_finite_positions_are_counted(call):
    x = torch.rand(9, 3)
    x[4, 1], x[7, 0] = math.nan, math.inf
    with pytest.raises(ValueError, match="2 of 9 rows, first in row 4"):
        call(x)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("`k` must be at least 1", lambda x: pg.knn_graph(x, 0)),
        ("`k` must be an integer", lambda x: pg.knn_graph(x, 2.5)),
        ("`r` must be zero or more", lambda x: pg.radius_graph(x, math.nan)),
        ("`flow`", lambda x: pg.knn_graph(x, 2, flow="up")),
        ("same number of columns", lambda x: pg.knn(x, x[:, :2], 2)),
        ("both `batch_x` and `batch_y`", lambda x: pg.knn(x, x, 2, torch.arange(9))),
        ("only 2 clouds", lambda x: pg.knn_graph(x, 2, torch.arange(9), batch_size=2)),
        (r"shape \(N, D\)", lambda x: pg.knn_graph(x[None], 2)),
        ("past the limit", lambda x: pg.knn_graph(x.double() * 1e200, 2)),
        ("past the limit", lambda x: pg.knn_graph(torch.rand(100_000, 1), 50_000)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.rand(9, 3))


def test_a_missing_torch_cluster_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_cluster", None)
    with pytest.raises(ImportError, match="pip install --no-build-isolation torch_cluster"):
        pg.knn_graph(torch.rand(5, 3), 2, backend="torch_cluster")


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["knn", "knn_graph", "radius", "radius_graph", "fps"])
def test_signatures_are_torch_clusters(name):
    import torch_cluster

    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind != each.KEYWORD_ONLY]

    theirs = positional(getattr(torch_cluster, name))
    if name == "fps":  # PyG's keyword `x` may stand in for `src`.
        theirs[0] = "src", None
    assert positional(getattr(pg, name)) == theirs


@pytest.mark.cluster
@pytest.mark.parametrize("shuffle", [False, True])
def test_results_are_torch_clusters(shuffle):
    import torch_cluster

    (_, x, batch), (_, y, batch_y) = ragged([30, 0, 25], shuffle), ragged([4, 2, 5], shuffle)
    calls = [("knn", (x, y, 3, batch, batch_y)), ("radius", (x, y, 0.4, batch, batch_y))]
    calls += [("knn_graph", (x, 3, batch, True, "target_to_source")), ("radius_graph", (x, 0.4, batch))]
    for name, arguments in calls:
        expected = getattr(pg, name)(*arguments).unique(dim=1)
        assert getattr(pg, name)(*arguments, backend="torch_cluster").unique(dim=1).equal(expected)
        assert shuffle or getattr(torch_cluster, name)(*arguments).unique(dim=1).equal(expected)
