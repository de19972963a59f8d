"""Every method of the CPU's search gives the brute-force answer, on the inputs that strain its shortcuts."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pointgraph as pg
from pointgraph.kernels.cpu import neighbors, tree
from pointgraph.kernels.cpu.search import exhaustive, grouped, shortlist, single
from tests.reference import nearest, ragged


@pytest.fixture(autouse=True)
def cpu_only(device):
    if device.type != "cpu":
        pytest.skip("about the CPU kernels")


def force(patch, method):
    patch.setattr(neighbors._Searcher, "_products_are_cheaper", lambda *_: method == "shortlist")
    if method == "single":
        patch.setattr(grouped, "run", lambda *_: None)


def record(patch, module, name):
    calls, function = [], getattr(module, name)
    patch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def by_axis(x, y, k=None, batch_x=None, batch_y=None, r=math.inf, loop=None):
    """`nearest`, for inputs where even the order of the sum decides."""
    squared = sum((x[:, axis] - y[:, axis, None]).square() for axis in range(x.shape[1]))
    if batch_x is not None:
        squared[batch_x != batch_y[:, None]] = math.inf
    if loop is not None:
        squared.fill_diagonal_(-1 if loop else math.inf)
    squared, order = squared.sort(stable=True)
    query, rank = (squared[:, :k] < r * r).nonzero().t()
    return torch.stack([query, order[query, rank]])


def normal(count, dims):
    return torch.randn(count, dims, dtype=torch.float64)


def shell(count, dims):
    """Seen from the first point, distances differ by about float32's rounding."""
    x = torch.nn.functional.normalize(normal(count, dims)) * (1 + 3e-7 * normal(count, 1))
    x[:1] = 0
    return x


def grid(count, dims):
    return torch.randint(3, (count, dims)).double()


METHODS = ["grouped", "single", "shortlist"]
SPREADS = {
    "normal": normal,
    "shell": shell,
    "grid": grid,
    "decimal grid": lambda count, dims: grid(count, dims) * 0.1 + 0.7,
    "piles": lambda count, dims: normal(3, dims)[torch.randint(3, (count,))],
    "near twins": lambda count, dims: normal(40, dims)[torch.randint(40, (count,))] + 1e-6 * normal(count, dims),
    "offset": lambda count, dims: normal(count, dims) + 1e13,
    "far clusters": lambda count, dims: normal(count, dims) + 300 * torch.randint(2, (count, 1)),
    "huge": lambda count, dims: normal(count, dims) * 1e148,
    "tiny": lambda count, dims: normal(count, dims) * 1e-140,
    "underflowing": lambda count, dims: normal(count, dims) * 1e-162,
    "every scale": lambda count, dims: normal(count, dims) * 10 ** (20 * normal(count, 1)).clamp(max=100),
}


def some_distance(x):
    """A radius on which a point lies, to rounding."""
    return math.sqrt((x - x[:1]).square().sum(1).quantile(0.2, interpolation="lower")) if len(x) else 1.0


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(("method", "dims"), [("grouped", 3), ("single", 3), ("grouped", 7), ("shortlist", 33)])
def test_hard_inputs(method, dims, spread, monkeypatch):
    force(monkeypatch, method)
    x = SPREADS[spread](200, dims)
    assert pg.knn_graph(x, 9).equal(by_axis(x, x, 9, loop=False).flip(0))
    r = some_distance(x)
    assert pg.radius(x, x[:60], r, max_num_neighbors=None).equal(by_axis(x, x[:60], r=r))


@given(
    st.sampled_from(METHODS),
    st.lists(st.integers(0, 120), min_size=1, max_size=3),
    st.sampled_from([1, 3, 4, 17, 70]),
    st.sampled_from(list(SPREADS)),
    st.sampled_from(list(SPREADS)),
    st.integers(1, 90),
    st.booleans(),
    st.integers(0, 2**31),
)
def test_any_method_on_any_clouds(method, sizes, dims, spread, query_spread, k, loop, seed):
    torch.manual_seed(seed)
    batch, batch_y = ragged(sizes, shuffle=True)[2], ragged([9, 0, 30], shuffle=True)[2]
    x, y = SPREADS[spread](len(batch), dims), SPREADS[query_spread](len(batch_y), dims)
    r = some_distance(x) or 1.0
    with pytest.MonkeyPatch.context() as patch:
        force(patch, method)
        assert pg.knn_graph(x, k, batch, loop).equal(by_axis(x, x, k, batch, batch, loop=loop).flip(0))
        assert pg.radius_graph(x, r, batch, loop, k).equal(by_axis(x, x, k, batch, batch, r, loop).flip(0))
        assert pg.knn(x, y, k, batch, batch_y).equal(by_axis(x, y, k, batch, batch_y))


@pytest.mark.parametrize("spread", ["normal", "grid", "piles"])
@pytest.mark.parametrize("method", METHODS)
def test_long_lists_from_large_clouds(method, spread, monkeypatch):
    force(monkeypatch, method)
    x = SPREADS[spread](2500, 5)
    for k in 5, 256, 700:
        every = pg.knn_graph(x, k, loop=True, flow="target_to_source")[1].view(-1, k)
        assert every[:, 0].equal(torch.arange(2500))
        expected = nearest(x, x[-20:], k + 1)[1].view(20, -1).tolist()
        others = [[row for row in rows if row != own][: k - 1] for own, rows in enumerate(expected, 2480)]
        assert every[-20:, 1:].tolist() == others
        assert pg.knn(x, x[:3], k).equal(nearest(x, x[:3], k))
    assert pg.radius(x, x[:9], 2.5, max_num_neighbors=None).equal(nearest(x, x[:9], r=2.5))


def test_cosine_of_features():
    x = normal(300, 64) * 10 ** normal(300, 1)
    similarity = torch.nn.functional.cosine_similarity(x[:, None], x, dim=2)
    expected = similarity.argsort(descending=True)[:, :8].flatten()
    assert pg.knn_graph(x, 8, loop=True, cosine=True)[0].equal(expected)


def test_torchs_settings_do_not_reach_the_products(monkeypatch):
    x, calls, before = (
        shell(300, 64).float(),
        record(monkeypatch, shortlist, "run"),
        torch.get_float32_matmul_precision(),
    )
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            edges = pg.knn_graph(x, 20)
    finally:
        torch.set_float32_matmul_precision(before)
    assert calls and edges.equal(nearest(x, x, 20, loop=False).flip(0))


def test_features_need_no_tree(monkeypatch):
    trees = record(monkeypatch, tree, "build")
    pg.knn_graph(torch.randn(1000, 128) + 1e3, 20)
    assert not trees


@pytest.mark.parametrize(("spanned", "uses_products"), [(2, False), (16, True)])
def test_the_choice_follows_how_the_points_spread(spanned, uses_products, monkeypatch):
    calls = record(monkeypatch, shortlist, "run")
    pg.knn_graph(torch.randn(12_000, spanned) @ torch.randn(spanned, 16), 8)
    assert bool(calls) == uses_products


def test_few_queries_split_little(monkeypatch):
    x, calls = torch.rand(50_000, 3), record(monkeypatch, single, "run")
    assert pg.knn(x, x[:4], 2000).equal(nearest(x, x[:4], 2000))
    assert len(calls[0][1].boxes) <= 2


def test_a_grid_stays_in_the_lanes(monkeypatch):
    calls = record(monkeypatch, single, "run")
    pg.knn_graph(torch.cartesian_prod(*[torch.arange(16.0)] * 3), 16)
    assert sum(len(places) for *_, places in calls) < 100


def test_a_pile_of_features_is_not_quadratic():
    edge_index = pg.knn_graph(torch.zeros(200_000, 16), 3)
    assert edge_index[:, -3:].tolist() == [[0, 1, 2], [199_999] * 3]


def test_a_capped_wide_radius_is_not_quadratic():
    x = torch.rand(100_000, 1)
    assert pg.radius_graph(x, 9.0, max_num_neighbors=65).equal(pg.knn_graph(x, 65))


@pytest.mark.slow
def test_a_huge_k_is_not_quadratic():
    x = torch.rand(2_000_000, 1, dtype=torch.float64)  # Insertion would take hours.
    assert pg.knn(x, x.new_zeros(1, 1), len(x))[1].equal(x[:, 0].argsort(stable=True))


@pytest.mark.slow
def test_ties_stay_in_bounds_when_a_point_wants_only_itself():
    program = "import pointgraph, torch; print(pointgraph.knn_graph(torch.zeros(11, 3), 1, loop=True).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"NUMBA_BOUNDSCHECK": "1"})
    assert json.loads(printed) == [list(range(11))] * 2


def one_hot(count, dims):
    return torch.eye(dims, dtype=torch.float64)[torch.randint(dims, (count,))]


TIES = {
    "zero rows": lambda count, dims: normal(count, dims) * (torch.rand(count, 1) > 0.3),
    "all equal": lambda count, dims: normal(1, dims).repeat(count, 1),
    "nearly zero rows": lambda count, dims: normal(count, dims) * torch.where(torch.rand(count, 1) > 0.1, 1, 1e-8),
    "one-hot": one_hot,
    "shifted one-hot": lambda count, dims: 3 * one_hot(count, dims) + 1e9,
    "sparse bits": lambda count, dims: (torch.rand(count, dims) < 0.02).double(),
}


@pytest.mark.parametrize("ties", TIES)
def test_tied_features_stay_on_the_shortlist(ties, monkeypatch):
    force(monkeypatch, "shortlist")
    scans, (x, y) = record(monkeypatch, exhaustive, "run"), TIES[ties](1400, 150).split(1300)
    assert pg.knn_graph(x, 16).equal(by_axis(x, x, 16, loop=False).flip(0))
    assert pg.knn(x, y, 16).equal(by_axis(x, y, 16))
    assert pg.radius(x, y, 2**0.5, max_num_neighbors=70).equal(by_axis(x, y, 70, r=2**0.5))
    assert not scans


@pytest.mark.parametrize("loop", [False, True])
def test_features_that_all_tie_need_no_tree(loop, monkeypatch):
    force(monkeypatch, "shortlist")
    trees, scans = record(monkeypatch, tree, "build"), record(monkeypatch, exhaustive, "run")
    batch = ragged([30, 0, 600], shuffle=True)[2]
    x = 0.1 * one_hot(630, 200)
    assert pg.knn_graph(x, 9, batch, loop).equal(by_axis(x, x, 9, batch, batch, loop=loop).flip(0))
    assert pg.radius(x, x[:20] * 0.5, 0.12).equal(by_axis(x, x[:20] * 0.5, 32, r=0.12))
    assert len(scans) == 2 and not trees


@pytest.mark.parametrize("scale", [1, 0.1, 80, 5001])
@pytest.mark.parametrize("shift", [0, 0.3, 3001])
def test_ties_that_float32_may_round(scale, shift, monkeypatch):
    force(monkeypatch, "shortlist")
    x = scale * (one_hot(2500, 90) + one_hot(2500, 90))
    y = scale * one_hot(30, 90) + shift
    assert pg.knn(x, y, 70).equal(by_axis(x, y, 70))


def test_copies_are_counted_within_each_cloud(monkeypatch):
    force(monkeypatch, "shortlist")
    x, batch = SPREADS["piles"](300, 9), ragged([200, 0, 100], shuffle=True)[2]
    assert pg.knn_graph(x, 5, batch).equal(by_axis(x, x, 5, batch, batch, loop=False).flip(0))
