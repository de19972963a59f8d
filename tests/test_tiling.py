from functools import partial

import pytest
import torch

from pointgraph.tiling import map_squares, map_tiles, squares, tiles


@pytest.mark.parametrize("kind", ["even", "uneven", "one spot"])
def test_cores_cover_each_point_once_within_the_budget(kind):
    pos = {"even": torch.rand(5000, 2), "uneven": torch.randn(5000, 3) ** 5, "one spot": torch.zeros(5000, 2)}[kind]
    found = list(tiles(pos, 300, 0.5))
    assert all(len(rows.unique()) == len(rows) <= 300 for rows, _ in found)
    assert torch.cat([rows[:core] for rows, core in found]).sort().values.equal(torch.arange(5000))


def test_a_local_function_is_exact_across_tiles():
    pos = torch.rand(3000, 2, dtype=torch.float64) + 6e6

    def neighbours(rows):
        return ((pos[rows, None] - pos[rows]).norm(dim=2) < 0.03).sum(1)

    assert map_tiles(neighbours, pos, 500, 0.03).equal(neighbours(torch.arange(3000)))


def test_a_small_cloud_is_one_tile():
    assert [(len(rows), core) for rows, core in tiles(torch.rand(99, 3), 100, 0.1)] == [(99, 99)]


def test_a_wrong_result_is_refused():
    with pytest.raises(ValueError, match="a row for each of 9 points"):
        map_tiles(lambda rows: rows[:2], torch.rand(9, 2), 100, 0.1)


@pytest.mark.parametrize("mapper", [partial(map_tiles, max_points=500), partial(map_squares, side=40)])
def test_integer_coordinates_past_float32_are_exact(mapper):
    pos = torch.randint(200, (2000, 2), dtype=torch.int32) + 2_000_000_000

    def neighbours(rows):
        return ((pos[rows, None] - pos[rows]).abs().amax(2) <= 5).sum(1)

    assert mapper(neighbours, pos, overlap=5).equal(neighbours(torch.arange(2000)))


def test_squares_lie_on_a_fixed_grid_with_their_context():
    pos = torch.cat([torch.rand(500, 2, dtype=torch.float64) * 4 - 2, torch.tensor([[3e7, 0.5]])])
    found = list(squares(pos, 1.0, 0.25))
    assert len(found) == 17
    for rows, core in found:
        corner = pos[rows[0]].floor()
        assert rows[:core].equal((pos.floor() == corner).all(1).nonzero()[:, 0])
        assert rows.sort().values.equal(((pos >= corner - 0.25) & (pos <= corner + 1.25)).all(1).nonzero()[:, 0])
    with pytest.raises(ValueError, match="between 0 and `side`"):
        next(squares(pos, 1.0, 2.0))
