"""Noise and ground, on generated land whose truth is known."""

import numpy as np
import pytest
import torch
from scipy import ndimage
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


def land_under(function, density=2.0, side=160):
    x, y = side * torch.rand(2, int(density * side**2), dtype=torch.float64) - side / 2
    return torch.stack([x, y, function(x, y) + 0.05 * torch.rand_like(x)], dim=1)


def box(x, y, width, length=None):
    return (x.abs() < width / 2) & (y.abs() < (length or width) / 2)


STEEP_LANDS = {
    "35 degrees": (lambda x, y: 0.7 * x, 0.2),
    "60 degrees": (lambda x, y: 1.6 * x - 0.66 * y, 0.2),
    "waves": (lambda x, y: 12 * (x / 12).sin() * (y / 15).cos(), 0.3),
    "hill": (lambda x, y: (30 - 0.8 * x.hypot(y)).clamp(min=0), 1.2),
    "ridge": (lambda x, y: -x.abs(), 1.2),
    "dike": (lambda x, y: (6 - 0.7 * x.abs()).clamp(0, 4), 1.2),
}


@pytest.mark.parametrize("density", [0.25, 4])
@pytest.mark.parametrize("land", STEEP_LANDS)
def test_steep_bare_ground_has_no_height(land, density):
    function, bound = STEEP_LANDS[land]  # A cell on a crease has one plane, so the bound there is a cell's rise.
    heights = height_above_ground(land_under(function, density)).abs()
    assert heights.max() < bound and heights.quantile(0.99) < 0.2


def test_trees_and_a_house_on_a_steep_slope_keep_their_heights():
    pos = land_under(lambda x, y: 0.7 * x)
    x, y, _ = pos.T
    is_roof = box(x, y, 12)
    height = (0.7 * (6 - x) + 3).where(is_roof, (torch.rand_like(x) < 0.6) * (2 + 15 * torch.rand_like(x)))
    pos[:, 2] += height
    errors = (height_above_ground(pos) - height).abs()
    assert errors[is_roof].median() < 0.3 and errors[~is_roof].max() < 1


LOW_BUILDINGS = {
    "shed": (lambda x, y: 2.5 * box(x, y, 25), 40),
    "widest": (lambda x, y: 2.0 * box(x, y, 40), 40),
    "as wide as a window": (lambda x, y: 2.5 * box(x, y, 34.9), 35),
    "hall": (lambda x, y: 6.0 * box(x, y, 60), 80),
    "turned": (lambda x, y: 2.5 * box(0.8 * x + 0.6 * y, 0.8 * y - 0.6 * x, 35, 60), 40),
    "cut by the edge": (lambda x, y: 2.5 * box(x + 70, y, 30), 40),
    "gable": (lambda x, y: (5.2 - 0.2 * x.abs()) * box(x, y, 30), 40),
    "parapet": (lambda x, y: 3.5 * box(x, y, 34) - 1.0 * box(x, y, 31), 40),
    "two levels": (lambda x, y: 2.2 * box(x, y, 38) + 1.2 * box(x, y, 26), 40),
    "annex": (lambda x, y: 2.5 * box(x, y, 30) + 9 * box(x - 25, y, 20, 30), 40),
    "courtyard": (lambda x, y: 2.5 * (box(x, y, 90) & ~box(x, y, 30)), 40),
}


@pytest.mark.parametrize("density", [0.25, 4])
@pytest.mark.parametrize("building", LOW_BUILDINGS)
def test_a_low_building_is_not_ground(building, density):
    function, widest = LOW_BUILDINGS[building]
    pos = land_under(function, density)
    assert (height_above_ground(pos, max_object_size=widest) - pos[:, 2]).abs().max() < 0.3


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: 3.0 * box(x, y, 90),
        lambda x, y: 2 * (x / 15).floor(),
        lambda x, y: -1.5 * ((x % 30 < 2) | (y % 30 < 2)),
    ],
    ids=["plateau", "terraces", "fields between ditches"],
)
def test_ground_with_steps_is_not_a_building(function):
    pos = land_under(function)
    assert (height_above_ground(pos).abs() < 0.5).float().mean() > 0.96


@pytest.mark.parametrize("edge", [15, 15.4])
def test_heights_over_known_ground_are_right_beside_a_step(edge):
    ground = torch.cartesian_prod(torch.arange(0, 30, 0.25), torch.arange(0, 30, 0.25), torch.zeros(1))
    ground[:, 2] = 5.0 * (ground[:, 0] >= edge)
    pos = torch.cat([ground, ground + torch.tensor([0.05, 0, 2])])
    over_ground, over_plants = height_above_ground(pos, is_ground=torch.arange(len(pos)) < len(ground)).chunk(2)
    assert not over_ground.any() and (over_plants - 2).abs().max() < 0.1


@pytest.mark.slow
def test_the_ground_of_the_isprs_samples(scans):
    read_las, errors = pytest.importorskip("pointgraph.io").read_las, []
    for path in scans.glob("isprs/*"):
        data = RemoveNoise()(read_las(path, ["classification"]))
        is_low, is_ground = height_above_ground(data.pos).abs() < 0.5, data.classification == 2
        errors.append((is_low != is_ground).float().mean())
    assert sum(errors) / len(errors) < 0.056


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
    assert torch.allclose(heights_above_openings(pos.cpu(), 1.0, [3], torch.float64)[:, 0], torch.stack(expected).cpu())


def test_wide_openings_equal_scipys():
    raster, windows = torch.rand(40, 23, dtype=torch.float64, device="cpu"), [3, 5, 15, 53, 121]
    pos = torch.column_stack([torch.cartesian_prod(torch.arange(40), torch.arange(23)).cpu(), raster.flatten()])
    padded = np.pad(raster.numpy(), 2, constant_values=np.inf)
    for window, heights in zip(windows, heights_above_openings(pos, 1.0, windows, torch.float64).T, strict=True):
        opened = ndimage.grey_opening(padded, window, mode="nearest")[2:-2, 2:-2]
        assert np.allclose(heights.view(40, 23), raster.numpy() - opened)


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


@pytest.mark.parametrize("distance", [0, 800, 100_000])
@pytest.mark.parametrize("spacing", [12, 25, 60])
def test_a_dense_tile_does_not_turn_a_sparse_one_into_noise(spacing, distance):
    sparse = spacing * torch.cartesian_prod(torch.arange(30.0), torch.arange(30.0), torch.zeros(1)).double()
    dense = torch.rand(50_000, 3, dtype=torch.float64) * torch.tensor([-40, 40, 0.05]) - torch.tensor([distance, 0, 0])
    assert not find_noise(torch.cat([sparse, dense])).any()


@pytest.mark.parametrize(("stray", "gap"), [(0.01 * (2**31 - 1), 1.0), (0.0, 0.05), (-1e18, 1.0), (3e38, 1.0)])
def test_a_very_far_point_is_noise_and_changes_nothing_else(stray, gap):
    pos = town(side=40)[0] * gap + torch.tensor(FAR)
    pos[5, 2] -= 30 * gap
    both = torch.cat([pos, torch.full((1, 3), stray)])
    assert find_noise(both, gap).tolist() == [*find_noise(pos, gap).tolist(), True] and find_noise(pos, gap)[5]
    if abs(stray) < 1e9:  # That is as far as a LAS file reaches.
        assert height_above_ground(both, gap, 40 * gap)[:-1].equal(height_above_ground(pos, gap, 40 * gap))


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


@pytest.mark.parametrize("count", [2, 3, 8, 9, 10, 30, 200])
@pytest.mark.parametrize("extent", [[9, 9, 9], [50, 0, 50], [2000, 2000, 500]], ids=["lump", "line", "scattered"])
def test_few_points_have_finite_heights(count, extent):
    pos = torch.rand(count, 3) * torch.tensor(extent)
    assert height_above_ground(pos).isfinite().all()
    for known in 1, count - 1:
        assert height_above_ground(pos, is_ground=torch.arange(count) < known).isfinite().all()


@pytest.mark.parametrize("function", [find_noise, height_above_ground])
def test_bad_input(function):
    with pytest.raises(ValueError, match=r"shape \(N, 3\)"):
        function(torch.rand(5, 2))
    with pytest.raises(ValueError, match="NaN"):
        function(torch.full((5, 3), torch.nan))
    with pytest.raises(ValueError, match="must be positive"):
        function(torch.rand(5, 3), 0)
