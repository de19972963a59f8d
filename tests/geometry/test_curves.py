import pytest
import torch

import pointgraph as pg


def grid(dims, side):
    cells = torch.cartesian_prod(*[torch.arange(side)] * dims).view(-1, dims)
    return cells[torch.randperm(len(cells))]


@pytest.mark.parametrize(("dims", "side"), [(1, 64), (2, 64), (3, 32), (4, 8), (6, 4)])
@pytest.mark.parametrize("order", ["hilbert", "hilbert-trans"])
def test_a_hilbert_curve_fills_each_cube_in_unit_steps(dims, side, order):
    cells = grid(dims, side)
    path = cells[pg.curve_order(cells, order=order)]
    assert (path.diff(dim=0).abs().sum(1) == 1).all()
    cubes = path.view(-1, 2**dims, dims) // 2
    assert (cubes == cubes[:, :1]).all()


def test_a_z_curve_interleaves_bits():
    cells = grid(3, 16)
    codes = sum((cells[:, axis] >> bit & 1) << (3 * bit + axis) for bit in range(4) for axis in range(3))
    assert pg.curve_order(cells, order="z").equal(codes.argsort())


@pytest.mark.parametrize("order", ["hilbert", "z"])
def test_trans_swaps_the_first_two_axes(order):
    pos = torch.rand(100, 3)
    assert pg.curve_order(pos, order=f"{order}-trans").equal(pg.curve_order(pos[:, [1, 0, 2]], order=order))


def test_one_spot_keeps_its_order():
    assert pg.curve_order(torch.ones(5, 3), torch.tensor([1, 0, 1, 0, 1])).tolist() == [1, 3, 0, 2, 4]
