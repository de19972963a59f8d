import contextlib
import importlib.util
import subprocess
import sys

import pytest
import torch
import torch_geometric.typing
from torch_geometric import nn, transforms
from torch_geometric.data import Batch, Data
from torch_geometric.nn import fps, knn, knn_graph, knn_interpolate, nearest, radius, radius_graph, voxel_grid

import pointgraph as pg
from pointgraph.pyg import patch_pyg
from tests import reference
from tests.reference import close, ragged

FLAGS = "WITH_KNN", "WITH_RADIUS", "WITH_FPS", "WITH_NEAREST", "WITH_GRID_CLUSTER"
pytestmark = pytest.mark.skipif(importlib.util.find_spec("pyg_lib") is not None, reason="the real one is installed")


@pytest.fixture(autouse=True)
def patched(monkeypatch):
    """The flags go back afterwards, and PyG never calls the operators without them."""
    for flag in FLAGS:
        monkeypatch.setattr(torch_geometric.typing, flag, False)
    patch_pyg()


def first_in_radius(x, y, r, cap, batch_x=None, batch_y=None, loop=True):
    """As the CUDA kernel goes through the rows of `x`, until it has `cap`."""
    is_near = (y.double()[:, None] - x.double()).square().sum(2) < r * r
    if batch_x is not None:
        is_near &= batch_y[:, None] == batch_x
    if not loop:
        is_near &= torch.arange(len(y))[:, None] != torch.arange(len(x))
    return (is_near & (is_near.cumsum(1) <= cap)).nonzero().t()


def two_sets():
    (_, x, batch_x), (_, y, batch_y) = ragged([30, 0, 2, 20]), ragged([5, 3, 4])
    return x, y, batch_x, batch_y


@pytest.mark.slow
def test_importing_changes_nothing():
    script = (
        "import torch, pointgraph.pyg, torch_geometric.typing as t; print(t.WITH_KNN, hasattr(torch.ops.pyg, 'knn'))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "False"]


def test_operators_that_pyg_already_has_are_left_alone(monkeypatch):
    defined, define = [], torch.library.custom_op
    monkeypatch.setattr(
        torch.library,
        "custom_op",
        lambda name, *rest, **options: defined.append(name) or define(name, *rest, **options),
    )
    patch_pyg()
    assert defined == []
    monkeypatch.setattr(torch_geometric.typing, "WITH_FPS", False)
    patch_pyg()
    assert defined == ["pyg::fps"]


def test_searches_between_two_sets():
    x, y, batch_x, batch_y = two_sets()
    assert knn(x, y, 4).equal(reference.nearest(x, y, 4))
    assert knn(x, y, 4, batch_x.int(), batch_y.int()).equal(reference.nearest(x, y, 4, batch_x, batch_y))
    assert radius(x, y, 0.5, batch_x, batch_y, 6).equal(first_in_radius(x, y, 0.5, 6, batch_x, batch_y))
    unit = torch.nn.functional.normalize
    assert knn(x, y, 4, cosine=True).equal(reference.nearest(unit(x), unit(y), 4))


def test_the_same_points_in_other_clouds():
    x, batch_x, batch_y = torch.rand(9, 3), torch.arange(9) // 3, torch.arange(9) // 5
    assert knn(x, x, 2, batch_x, batch_y).equal(reference.nearest(x, x, 2, batch_x, batch_y))


@pytest.mark.parametrize("loop", [False, True])
def test_graphs(loop):
    x, _, batch, _ = two_sets()
    assert knn_graph(x, 4, batch, loop).equal(reference.nearest(x, x, 4, batch, batch, loop=loop).flip(0))
    edges = radius_graph(x, 0.5, batch, loop, 6, "target_to_source", batch_size=6)
    assert edges.equal(first_in_radius(x, x, 0.5, 6, batch, batch, loop))
    assert radius_graph(x, 0.5, batch, loop, 6).equal(edges.flip(0))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, pg.disable_kernels])
@pytest.mark.parametrize("cap", [1, 5, 70, 10**12])
@pytest.mark.parametrize("dims", [1, 3, 8])
def test_a_capped_radius_keeps_the_lowest_rows(dims, cap, mode):
    batch_x, batch_y = ragged([256, 0, 1, 90])[2], ragged([40, 3, 2, 9, 4])[2]
    x, y = torch.randint(8, (347, dims)).float(), 8 * torch.rand(58, dims)
    x = x[x[:, 0].argsort()] if cap == 5 else x
    with mode():
        for r in 0.0, 2.0, 7.0, torch.inf:
            assert radius(x, y, r, batch_x, batch_y, cap).equal(first_in_radius(x, y, r, cap, batch_x, batch_y))
        edges = radius_graph(x, 3.0, batch_x, max_num_neighbors=cap)
        assert edges.equal(first_in_radius(x, x, 3.0, cap, batch_x, batch_x, loop=False).flip(0))
        assert radius(x, y[:2], 5.0, max_num_neighbors=cap).equal(first_in_radius(x, y[:2], 5.0, cap))


@pytest.mark.triton
def test_a_capped_radius_on_the_gpus_search(triton_kernels):
    x, y, batch_x, batch_y = two_sets()
    assert radius(x, y, 0.7, batch_x, batch_y, 4).equal(first_in_radius(x, y, 0.7, 4, batch_x, batch_y))


def test_a_radius_around_everything_is_not_quadratic():
    edges = radius_graph(torch.rand(100_000, 3), 9.0, max_num_neighbors=2)
    assert edges[0, :6].tolist() == [1, 2, 0, 2, 0, 1] and edges[0, 6:].equal(torch.arange(2).repeat(99_997))


def test_identical_points_are_listed_by_row():
    x, batch = torch.rand(20, 3).repeat(3, 1)[torch.randperm(60)], torch.arange(60) // 59
    assert knn(x, x, 5, batch, batch).equal(reference.nearest(x, x, 5, batch, batch))


UNSORTED_CALLS = {
    "knn": lambda x, batch: knn(x, x, 2, batch, batch.sort().values),
    "knn's queries": lambda x, batch: knn(x, x, 2, batch.sort().values, batch),
    "knn_graph": lambda x, batch: knn_graph(x, 2, batch),
    "radius": lambda x, batch: radius(x, x, 0.5, batch, batch),
    "radius_graph": lambda x, batch: radius_graph(x, 0.5, batch),
    "fps": fps,
    "nearest": lambda x, batch: nearest(x, x, batch, batch),
    "knn_interpolate": lambda x, batch: knn_interpolate(x, x, x, batch, batch),
    "DynamicEdgeConv": lambda x, batch: nn.DynamicEdgeConv(torch.nn.Linear(6, 4), 2)(x, batch),
    "GravNetConv": lambda x, batch: nn.GravNetConv(3, 4, 2, 2, 2)(x, batch),
    "XConv": lambda x, batch: nn.XConv(3, 4, 3, 2, hidden_channels=2)(x, x, batch),
    "KNNGraph": lambda x, batch: transforms.KNNGraph(2)(Data(pos=x, batch=batch)),
}


@pytest.mark.parametrize("name", UNSORTED_CALLS)
def test_an_unsorted_batch_is_refused(name):
    with pytest.raises(ValueError, match="sorted `batch`, but it falls at row 2"):
        UNSORTED_CALLS[name](torch.rand(10, 3), torch.arange(10) % 2)


@pytest.mark.slow
def test_patched_layers_still_script_and_compile():
    (x, _, batch), conv = ragged([20, 9]), nn.DynamicEdgeConv(torch.nn.Linear(32, 8), k=4)
    assert torch.jit.script(knn_graph)(x, 3, batch).equal(knn_graph(x, 3, batch))
    close(torch.compile(conv, backend="aot_eager")(x, batch), conv(x, batch))


def test_identical_points_get_exactly_k_neighbours():
    assert knn_graph(torch.ones(10, 3), 3).shape == (2, 30)
    assert radius_graph(torch.ones(10, 3), 1.0, max_num_neighbors=3).shape == (2, 30)


def test_ignoring_the_same_index_between_two_sets():
    x = torch.arange(4.0)[:, None]
    pairs = torch.ops.pyg.radius(x, torch.tensor([[0.1], [2.9]]), None, None, 9.0, 2, 1, True)
    assert pairs.tolist() == [[0, 0, 1, 1], [1, 2, 0, 2]]


def test_fps():
    x, batch = torch.tensor([0.0, 1, 5, 3, 7, 8, 20])[:, None], torch.tensor([0, 0, 0, 0, 2, 2, 2])
    assert fps(x, batch, 0.6, random_start=False).tolist() == [0, 2, 3, 4, 6]
    assert fps(x, ratio=0.25, random_start=False).tolist() == [0, 6]
    assert len({int(fps(x, ratio=0.1)) for _ in range(20)}) > 1


def test_nearest_and_interpolation():
    (features, x, batch_x), (_, y, batch_y) = ragged([9, 5]), ragged([4, 6])
    distances = torch.cdist(y.double(), x.double()).masked_fill(batch_y[:, None] != batch_x, torch.inf)
    assert nearest(y, x, batch_y, batch_x).equal(distances.argmin(1))
    near, rows = distances.topk(3, largest=False)
    weights = (near**-2 / (near**-2).sum(1, keepdim=True))[:, :, None]
    close(knn_interpolate(features, x, y, batch_x, batch_y), (features[rows] * weights).sum(1))


def test_voxel_grid_numbers_every_voxel_with_the_first_axis_fastest():
    pos, batch = torch.tensor([[0.0, 0], [11, 9], [2, 8], [2, 2], [8, 3]]), torch.tensor([0, 0, 0, 1, 1])
    assert voxel_grid(pos, 5).tolist() == [0, 5, 3, 0, 1]
    assert voxel_grid(pos, 5, batch).tolist() == [0, 5, 3, 6, 7]
    assert voxel_grid(pos, [5, 10], batch, start=-1, end=[18, 14]).tolist() == [0, 6, 0, 8, 9]


def test_no_points():
    x, batch = torch.empty(0, 3), torch.empty(0, dtype=torch.long)
    assert knn_graph(x, 3, batch).shape == radius(x, x, 1.0, batch, batch).shape == (2, 0)
    assert fps(x, batch).shape == nearest(x, x).shape == voxel_grid(x, 1.0).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: knn_graph(x, 2, torch.zeros(3, dtype=torch.long)), "one cloud id for each of the 4 points"),
        (lambda x: knn(x, x, 2, torch.arange(4)), "both `batch_x` and `batch_y`"),
        (lambda x: fps(x, torch.arange(4), batch_size=2), "only 2 clouds"),
        (lambda x: knn_graph(x, 2, torch.arange(4) - 1), "must not be negative"),
        (lambda x: radius_graph(x * torch.nan, 1.0), "NaN"),
        (lambda x: nearest(x, x[:2], torch.arange(4), torch.arange(2)), "2 points of `x` are in a cloud"),
        (lambda x: voxel_grid(x * torch.nan, 1.0), "NaN"),
        (lambda x: voxel_grid(x, 0.0), "`size` must be positive"),
        (lambda x: voxel_grid(x, 1e-12), "use larger ones"),
    ],
)
def test_mistakes_get_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(4, 3))


@pytest.mark.parametrize("name", ["knn", "radius", "fps", "nearest", "grid_cluster"])
def test_opcheck(name):
    x, y, ptr = torch.rand(9, 3), torch.rand(9, 3), torch.tensor([0, 4, 9])
    arguments = {"fps": (x, ptr, 0.5, False), "grid_cluster": (x, torch.full((3,), 0.3))}.get(name, (x, y, ptr, ptr))
    assert set(torch.library.opcheck(getattr(torch.ops.pyg, name).default, arguments).values()) == {"SUCCESS"}


def assert_trains(module, *arguments):
    """One small step lowers the loss."""

    def loss():
        torch.manual_seed(0)
        return (module(*arguments) - 1).square().mean()

    (before := loss()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    torch.optim.SGD(module.parameters(), lr=1e-3).step()
    assert loss() < before


def test_dynamic_edge_conv():
    (x, _, batch), linear = ragged([20, 9]), torch.nn.Linear(32, 8)
    conv, (targets, sources) = nn.DynamicEdgeConv(linear, k=4), reference.nearest(x, x, 4, batch, batch)
    close(conv(x, batch), linear(torch.cat([x[targets], x[sources] - x[targets]], dim=1)).view(29, 4, 8).amax(1))
    assert_trains(conv, x, batch)


def test_x_conv():
    assert_trains(nn.XConv(16, 8, dim=3, kernel_size=3, dilation=2), *ragged([20, 9]))


def test_grav_net_conv():
    x, _, batch = ragged([20, 9])
    assert_trains(nn.GravNetConv(16, 8, space_dimensions=4, propagate_dimensions=5, k=3), x, batch)


def test_transforms():
    clouds = [Data(x=x, pos=pos) for x, pos, _ in (ragged([90]), ragged([50]))]
    data = transforms.GridSampling(0.5, start=0.0, end=1.0)(Batch.from_data_list(clouds))
    assert data.batch.tolist() == [0] * 8 + [1] * 8
    close(data.x[0], clouds[0].x[(clouds[0].pos < 0.5).all(1)].mean(0))
    data = transforms.KNNGraph(3)(data)
    assert data.edge_index.equal(reference.nearest(data.pos, data.pos, 3, data.batch, data.batch, loop=False).flip(0))
    assert_trains(nn.GraphConv(16, 4), data.x, data.edge_index)


def test_torch_pointclouds_pointnet2():
    models = pytest.importorskip("torch_pointcloud.models.pointnet2")
    levels = {"ratios": [0.5, 0.5], "radii": [0.3, 0.6], "num_neighbors": [8, 8]}
    model = models.PointNet2Segmentation(16, 3, sa_channels=[[8], [16]], fp_channels=[[16], [8]], **levels)
    assert_trains(model, *ragged([60, 40]))


def test_torch_pointclouds_dgcnn():
    models = pytest.importorskip("torch_pointcloud.models.dgcnn")
    assert_trains(models.DGCNNClassification(16, 3, channels=[8, 8], num_neighbors=4), *ragged([30, 20, 25]))
