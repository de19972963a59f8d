import pytest
import torch

from pointgraph.tiling import map_tiles, tiles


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
