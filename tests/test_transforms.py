import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch_geometric.transforms
from torch_geometric.data import Batch, Data

import pointgraph as pg
from pointgraph.transforms import (
    EstimateNormals,
    HeightAboveGround,
    KNNGraph,
    RadiusGraph,
    RandomCrop,
    RandomFlip,
    RandomRotate,
    RemoveNoise,
    SpatialSort,
    VoxelSubsample,
)
from tests.reference import nearest, random_edges


def labelled(count=40, edges=90):
    """Every attribute tells which point or edge it belongs to."""
    edge_index = random_edges(torch.zeros(count), count=edges)
    data = Data(
        pos=torch.rand(count, 3), y=torch.arange(count), edge_index=edge_index, edge_attr=edge_index.t().clone()
    )
    data.face, data.name = torch.randint(count, (3, 30)), "scan"
    return data


def test_graph_transforms_replace_the_graph_and_its_attributes():
    data = labelled()
    data.edge_weight = torch.ones(90)
    for transform, r in (KNNGraph(3, loop=True), torch.inf), (RadiusGraph(0.3, True, 3), 0.3):
        out = transform(data)
        assert out.edge_index.equal(nearest(data.pos, data.pos, 3, r=r, loop=True).flip(0))
        assert sorted(out.keys()) == ["edge_index", "face", "name", "pos", "y"]
    assert data.edge_index.shape == (2, 90) and data.edge_attr is not None
    assert KNNGraph(3, force_undirected=True)(data).is_undirected()


@pytest.mark.parametrize("transform", [SpatialSort(), VoxelSubsample(0.3), RandomCrop(25)], ids=repr)
@pytest.mark.parametrize("edges", [90, 40])
def test_attributes_edges_and_faces_stay_aligned(transform, edges):
    data = labelled(edges=edges)
    out = transform(data)
    assert out.pos.equal(data.pos[out.y]) and out.name == "scan" and out.num_nodes == len(out.y)
    assert out.y[out.edge_index].t().equal(out.edge_attr)
    assert out.edge_attr.equal(data.edge_attr[torch.isin(data.edge_attr, out.y).all(1)])
    assert out.y[out.face].equal(data.face[:, torch.isin(data.face, out.y).all(0)])


def test_spatial_sort_follows_the_curve():
    pos = torch.rand(50, 3)
    assert SpatialSort("z")(Data(pos=pos)).pos.equal(pos[pg.curve_order(pos, order="z")])


def test_voxel_subsample_keeps_the_first_of_each_voxel():
    data = Data(pos=torch.tensor([[2.5], [0.0], [0.9], [2.1], [1.0]]), y=torch.arange(5))
    assert VoxelSubsample(1.0)(data).y.tolist() == [0, 1, 4]


def test_bad_input():
    with pytest.raises(ValueError, match=r"data\.pos"):
        KNNGraph()(Data(x=torch.rand(3, 3)))
    with pytest.raises(TypeError, match="before batching"):
        SpatialSort()(Batch.from_data_list([labelled()]))


@pytest.mark.parametrize("transform", [KNNGraph(2), RadiusGraph(0.5), VoxelSubsample(9.0), SpatialSort()], ids=repr)
def test_a_label_as_long_as_the_edges_survives(transform):
    data = Data(pos=torch.rand(5, 3), edge_index=torch.tensor([[0, 1], [1, 0]]), y=torch.tensor([0.3, 0.7]))
    assert transform(data).y.equal(data.y)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float64])
def test_a_crop_is_a_square_around_one_of_its_points(dtype):
    pos = torch.randint(1000, (400, 3)).to(dtype) + 2_000_000_000
    data = Data(pos=pos, y=torch.arange(400))
    crop = RandomCrop(50)(data)
    reach = (crop.pos[:, None, :2] - pos[:, :2]).abs().amax(2)
    is_inside = torch.isin(data.y, crop.y)
    assert len(crop.y) == 50 and crop.pos.equal(pos[is_inside]) and not crop.y.equal(RandomCrop(50)(data).y)
    assert (reach[:, is_inside].amax(1) <= reach[:, ~is_inside].amin(1)).any()
    assert RandomCrop(400)(data).pos.equal(pos)


SELECTIONS = [SpatialSort(), VoxelSubsample(0.3), RandomCrop(25), RemoveNoise(max_share=0.05)]
NAMES = "edge_of_flight_line", "is_edge", "scan_index", "face", "face_id", "batch_id", "adj", "adjusted", "node_time"
FORMS = {
    "tensor": lambda rows: rows,
    "columns": lambda rows: torch.stack([rows, -rows], 1)[:, :, None],
    "matrix": lambda rows: torch.stack([rows, -rows], 1),
    "uint16": lambda rows: rows.to(torch.uint16),
    "array": lambda rows: rows.numpy(force=True),
    "strings": lambda rows: rows.numpy(force=True).astype(str),
    "list": lambda rows: rows.tolist(),
    "tuple": lambda rows: tuple(rows.tolist()),
    "dict": lambda rows: {"inner": rows.numpy(force=True), "unit": "m"},
}


def scan(edges):
    data = Data(pos=torch.rand(40, 3), row=torch.arange(40))
    data.pos[7, 2] = -9
    if edges is not None:
        data.edge_index = random_edges(torch.zeros(40), count=edges)
        data.edge_weight = data.edge_index[0].clone()
    return data


@pytest.mark.parametrize("transform", [*SELECTIONS, KNNGraph(2), RadiusGraph(0.3)], ids=repr)
@pytest.mark.parametrize("edges", [None, 40, 90])
def test_point_attributes_follow_their_points_whatever_their_names(transform, edges, recwarn):
    for form in FORMS.values():
        data = scan(edges)
        data.update({name: form(data.row) for name in NAMES})
        out = transform(data)
        assert all(repr(out[name]) == repr(form(out.row)) for name in NAMES)
        if transform in SELECTIONS:
            assert not out.row.equal(data.row) and out.pos.equal(data.pos[out.row])
            assert edges is None or out.edge_weight.equal(out.row[out.edge_index[0]])
        else:
            assert "edge_weight" not in out
    assert not recwarn


def test_a_doubtful_name_goes_with_the_points_and_is_reported():
    data = scan(40)
    data.edge_score = data.row
    with pytest.warns(UserWarning, match="edge_score"):
        out = SpatialSort()(data)
    assert out.edge_score.equal(out.row)


def test_attributes_of_other_shapes():
    data, matrix = labelled(), torch.rand(40, 40).round()
    data.face_corners, data.column_index, data.num_nodes = data.face.t(), data.y.repeat(2, 1), 40
    data.adj, data.adj_t, data.x = matrix, matrix.t().to_sparse_csr(), matrix.to_sparse()
    data.edge_names = [str(pair) for pair in data.edge_attr.tolist()]
    out = RandomCrop(25)(data)
    assert out.face_corners.equal(out.y[out.face].t()) and out.column_index.equal(out.y.repeat(2, 1))
    assert out.adj.equal(matrix[out.y][:, out.y]) and out.adj_t.to_dense().equal(out.adj.t())
    assert out.x.to_dense().equal(matrix[out.y]) and out.num_nodes == 25
    assert out.edge_names == [str(pair) for pair in out.edge_attr.tolist()]


def test_one_point_left_keeps_the_axis_of_an_array():
    assert VoxelSubsample(9.0)(Data(pos=torch.rand(5, 3), color=np.ones((5, 3)))).color.shape == (1, 3)


def two_fields():
    """Level ground, and a small field 20 m under it, in shuffled rows."""
    pos, batch = torch.rand(4030, 3) * torch.tensor([30, 30, 0.1]), 2 * (torch.arange(4030) >= 4000)
    pos[4000:] = pos[4000:] * 0.03 + torch.tensor([15, 15, -20])
    rows = torch.randperm(4030)
    return Data(pos=pos[rows], batch=batch[rows], row=rows)


def test_each_cloud_has_its_own_ground_and_noise():
    data = two_fields()
    assert HeightAboveGround()(data).x.abs().max() < 0.5
    assert len(RemoveNoise()(data).pos) == 4030
    data.pos[data.row == 5, 2] = -20
    assert RemoveNoise()(data).row.equal(data.row[data.row != 5])


def test_each_cloud_gets_its_own_crop():
    assert RandomCrop(100)(two_fields()).batch.bincount().tolist() == [100, 0, 30]
    unbatched = Data(**Batch.from_data_list([Data(pos=torch.rand(size, 3)) for size in (9, 3, 7)]).to_dict())
    assert RandomCrop(5)(unbatched).ptr.tolist() == [0, 5, 8, 13]


def test_a_random_point_of_each_voxel():
    data = Data(pos=torch.tensor([[2.5], [0.0], [0.9], [2.1], [1.0], [0.5]]), y=torch.arange(6))
    transform = VoxelSubsample(1.0, random=True)
    draws = Counter(tuple(transform(data).y.tolist()) for _ in range(300))
    assert set(draws) == {tuple(sorted([first, 4, last])) for first in (1, 2, 5) for last in (0, 3)}
    assert min(draws.values()) > 25
    assert transform(Data(pos=torch.empty(0, 3))).pos.shape == (0, 3)
    assert transform(Data(pos=torch.zeros(4, 3), batch=torch.tensor([1, 0, 1, 0]))).batch.sort().values.tolist() == [
        0,
        1,
    ]


def test_estimated_normals_keep_the_clouds_apart():
    pos, batch = torch.rand(60, 3), torch.arange(60) % 2
    pos[0::2, 0], pos[1::2, 1] = 0.5, 0.5
    out = EstimateNormals(8, towards=(9, -9, 0))(Data(pos=pos, batch=batch))
    torch.testing.assert_close(out.normal, torch.tensor([[1.0, 0, 0], [0, -1, 0]])[batch])


@pytest.mark.parametrize(
    ("name", "arguments", "dims"),
    [
        *[("RandomRotate", (180, axis), 3) for axis in (0, 1, 2, -1)],
        ("RandomRotate", ([10, 50],), 2),
        *[("RandomFlip", (axis, 0.7), 3) for axis in (0, 1, -1)],
    ],
)
def test_points_move_as_in_pyg_and_normals_with_them(name, arguments, dims):
    pos, normal = torch.rand(2, 9, dims)
    data = Data(pos=pos.clone(), normal=normal.clone())
    for seed in range(4):
        random.seed(seed)
        out = getattr(pg.transforms, name)(*arguments)(data)
        random.seed(seed)
        expected = getattr(torch_geometric.transforms, name)(*arguments)(Data(pos=torch.cat([pos, normal])))
        torch.testing.assert_close(torch.cat([out.pos, out.normal]), expected.pos)
    assert data.pos.equal(pos) and data.normal.equal(normal)


def test_a_rotation_keeps_the_shape_of_a_georeferenced_scan():
    pos = 100 * torch.rand(50, 3, dtype=torch.float64) + 6e6
    out = RandomRotate((33, 33), axis=2)(Data(pos=pos, normal=torch.rand(50, 3)))
    torch.testing.assert_close(torch.pdist(out.pos), torch.pdist(pos), atol=1e-8, rtol=0)
    assert out.normal.dtype == torch.float32 and out.pos[:, 2].equal(pos[:, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomRotate((1, 2, 3)), "`degrees`"),
        (lambda: RandomRotate(torch.nan), "`degrees`"),
        (lambda: RandomRotate(9, axis=3), "`axis`"),
        (lambda: RandomRotate(9)(Data(pos=torch.rand(5, 4))), r"\(N, 3\)"),
        (lambda: RandomRotate(9)(Data(pos=torch.rand(5, 3), normal=torch.rand(5, 2))), "`normal`"),
        (lambda: RandomFlip(0, p=2), "`p`"),
        (lambda: RandomFlip(2, p=0)(Data(pos=torch.rand(5, 2))), "only 2 columns"),
    ],
)
def test_a_bad_augmentation_gets_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
