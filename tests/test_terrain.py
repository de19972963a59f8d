"""Noise and ground, on generated land whose truth is known."""

import pytest
import torch
from torch_geometric.data import Data

from pointgraph.terrain import find_noise, height_above_ground
from pointgraph.terrain.cells import heights_above_openings, lowest_points
from pointgraph.transforms import HeightAboveGround, RemoveNoise

FAR = [770_000, 6_277_000, 300]
LANDS = {
    "flat": lambda x, y: 0 * x,
    "steep": lambda x, y: 0.5 * x + 0.2 * y,
    "hills": lambda x, y: 2 * (x / 20).sin() * (y / 15).cos(),
    "cliff": lambda x, y: 12.0 * (x > 75),
}


def town(land="flat", density=2.0, side=120):
    """Points, and their true heights: a house 25 m wide and a tree."""
    x, y = side * torch.rand(2, int(density * side**2), dtype=torch.float64)
    on_roof = ((x - 30).abs() < 12.5) & ((y - 30).abs() < 10)
    in_tree = ((x - 30).hypot(y - 52) < 4) & (torch.rand(len(x)) < 0.7)
    height = 6.0 * on_roof + in_tree * (3 + 5 * torch.rand(len(x)))
    return torch.stack([x, y, LANDS[land](x, y) + height], dim=1), height


@pytest.mark.parametrize("land", LANDS)
def test_heights_follow_the_land(land):
    pos, height = town(land)
    assert ((height_above_ground(pos) - height).abs() < 0.5).float().mean() > 0.96
    assert (height_above_ground(pos)[height > 0] > 1.5).float().mean() > 0.97


def test_known_ground_is_not_estimated():
    pos, height = town("steep")
    assert (height_above_ground(pos, is_ground=height == 0) - height).abs().quantile(0.95) < 0.1
    assert height_above_ground(pos, is_ground=torch.ones(len(pos), dtype=torch.bool))[height == 6].median() < 0.1


def test_openings_equal_their_definition():
    raster = torch.rand(12, 12, dtype=torch.float64)
    pos = torch.column_stack([torch.cartesian_prod(torch.arange(12), torch.arange(12)), raster.flatten()])
    expected = [
        z - max(raster[max(i - 1, 0) : i + 2, max(j - 1, 0) : j + 2].min() for i, j in centres)
        for x, y, z in pos.tolist()
        for centres in [[(int(x) + i, int(y) + j) for i in (-1, 0, 1) for j in (-1, 0, 1)]]
    ]
    assert torch.allclose(heights_above_openings(pos.cpu(), 1.0, [3])[:, 0], torch.stack(expected).cpu())


def test_each_cell_keeps_its_lowest_point():
    pos = torch.tensor([[0.5, 0.5, 3], [-0.5, 0.5, 9], [0.1, 0.9, 2], [0.7, 0.2, 2]]).double()
    of_point, lowest = lowest_points(pos, 1.0)
    assert lowest[of_point].equal(pos[[2, 1, 2, 2]])


def test_far_points_and_georeferencing_change_no_height():
    pos = (town("hills")[0] * 64).round() / 64
    heights = height_above_ground(pos)
    assert height_above_ground(torch.cat([pos, pos[:9] + 30_000]))[:-9].equal(heights)
    assert height_above_ground(pos + torch.tensor([512 * 1500, 512 * 12_000, 300])).equal(heights)


def test_integer_centimetres_give_the_heights_of_metres():
    centimetres = (town("hills")[0] * 100).int() + torch.tensor([51_200 * 1500, 51_200 * 12_000, 0], dtype=torch.int32)
    in_metres = height_above_ground(centimetres.double() / 100)
    assert (height_above_ground(centimetres, 100, 4000) / 100 - in_metres).abs().quantile(0.999) < 1e-3


@pytest.mark.parametrize("density", [1, 20])
@pytest.mark.parametrize("land", LANDS)
def test_noise_low_high_far_and_clumped_is_found_and_little_else(land, density):
    pos = town(land, density, side=100)[0]
    inner = pos[((pos[:, :2] - torch.tensor([50, 80])).abs() < 10).all(1)]
    offsets = torch.tensor([[0, 0, -40], [0, 0, -900], [0, 0, 150], [30_000, 0, 0], [-700_000, -6e6, 0]])
    clump = inner[9] + torch.rand(12, 3) - torch.tensor([0, 0, 70])
    found = find_noise(torch.cat([pos, inner[:5] + offsets, clump]) + torch.tensor(FAR))
    assert found[len(pos) :].all() and found[: len(pos)].float().mean() < 1e-3


def test_a_wire_and_the_ground_under_thick_trees_are_not_noise():
    pos = torch.rand(60_000, 3, dtype=torch.float64) * torch.tensor([50, 50, 3])
    pos[:, 2] = torch.where(torch.rand(60_000) < 0.05, 0, pos[:, 2] + 15)
    wire = torch.column_stack([torch.arange(0, 50, 0.5), torch.full((100,), 25), torch.full((100,), 40)])
    found = find_noise(torch.cat([pos, wire]))
    assert not found[-100:].any() and found[:-100][pos[:, 2] == 0].float().mean() < 0.01


def test_the_transforms_keep_attributes_and_exact_coordinates():
    pos, height = town()
    pos = (pos * 100).long() + 100 * torch.tensor(FAR)
    pos[5, 2] -= 5000
    data = Data(pos=pos, y=torch.arange(len(pos)), x=torch.ones(len(pos), 2))
    out = HeightAboveGround(100, 4000)(RemoveNoise(gap=100)(data))
    assert 5 not in out.y and len(out.y) > 0.999 * len(pos) and out.pos.equal(pos[out.y])
    assert out.x[:, :2].eq(1).all() and (out.x[:, 2] / 100 - height[out.y]).abs().max() < 0.01
    assert HeightAboveGround(100, 4000, attr_name="height")(out).height.equal(out.x[:, 2]) and data.x.shape[1] == 2


@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_tiny_clouds_on_one_spot(count):
    pos = torch.ones(count, 3)
    assert find_noise(pos).tolist() == [False] * count and height_above_ground(pos).tolist() == [0] * count


@pytest.mark.parametrize("function", [find_noise, height_above_ground])
def test_bad_input(function):
    with pytest.raises(ValueError, match=r"shape \(N, 3\)"):
        function(torch.rand(5, 2))
    with pytest.raises(ValueError, match="NaN"):
        function(torch.full((5, 3), torch.nan))
    with pytest.raises(ValueError, match="must be positive"):
        function(torch.rand(5, 3), 0)
