import pytest
import torch
from torch_geometric.data import Batch, Data

import pointgraph as pg
from pointgraph.transforms import KNNGraph, RadiusGraph, RandomCrop, SpatialSort, VoxelSubsample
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
