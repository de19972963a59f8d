import pytest
import torch

import pointgraph as pg
from pointgraph import CurvePatches
from pointgraph.geometry.curves import MAX_CELL, ORDERS
from tests import reference
from tests.models.ptv3_cases import stored
from tests.models.ptv3_reference import patch_mask


def unequal_clouds():
    """Shuffled cells, whose clouds need cubes of different sizes."""
    tops = {0: (40, 31), 2: (16, 200), 3: (5, 6), 4: (21, MAX_CELL)}
    cells = [torch.randint(top, (count, 3)).unique(dim=0) for count, top in tops.values()]
    for own, (_, top) in zip(cells, tops.values(), strict=True):
        own[0, 1] = top
    batch = torch.cat([torch.full((len(own),), cloud) for cloud, own in zip(tops, cells, strict=True)])
    rows = torch.randperm(len(batch))
    return torch.cat(cells)[rows], batch[rows]


def expected_pairs(cells, batch, order):
    mask = torch.zeros(len(cells), len(cells), dtype=torch.bool)
    for cloud in batch.unique():
        rows = (batch == cloud).nonzero()[:, 0]
        mask[rows[:, None], rows] = patch_mask(cells[rows], (int(cells[rows].max()) + 1).bit_length(), order, 8)
    return mask.nonzero().t().flip(0)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("depth", [2, 3, 7, 11, 16])
def test_the_curves_are_the_authors(order, depth):
    rows = CurvePatches(1, order)(stored(f"cells of depth {depth}")).queries.layout.order
    assert rows.equal(stored(f"{order} of depth {depth}"))


def test_the_last_patch_borrows_keys():
    cells = torch.arange(10)[:, None] * torch.tensor([0, 0, 1])
    source, target = CurvePatches(4)(cells).as_graph(1).edge_index
    assert [source[target == row].tolist() for row in (0, 7, 8)] == [[0, 1, 2, 3], [4, 5, 6, 7], [6, 7, 8, 9]]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("backend", ["fused", "padded", "scatter"])
def test_a_block_attends_in_patches(order, backend):
    cells, batch = unequal_clouds()
    block = reference.randomised(pg.TransformerBlock(16, 2, neighborhood=CurvePatches(8, order)))
    x = torch.randn(len(cells), 16, requires_grad=True)
    with pg.attention_backend(backend):
        out = block(x, batch=batch, pos=cells)
    reference.same_with_gradients(out, reference.block(block, x, expected_pairs(cells, batch, order)), [x])


@pytest.mark.triton
@pytest.mark.usefixtures("triton_kernels")
@pytest.mark.parametrize("order", ORDERS)
def test_the_triton_kernel_sorts_cells(order):
    cells, batch = unequal_clouds()
    for clouds in batch, None:
        with pg.disable_kernels():
            expected = CurvePatches(8, order)(cells, clouds).queries.layout.order
        assert CurvePatches(8, order)(cells, clouds).queries.layout.order.equal(expected)


def test_dense_and_empty_input():
    assert str(CurvePatches(4)(torch.randint(99, (2, 6, 3)))) == "Groups(queries=12, keys=12, groups=4)"
    assert str(CurvePatches(4)(torch.zeros(0, 3))) == "Groups(queries=0, keys=0, groups=0)"


@pytest.mark.parametrize("value", [0.5, -1, MAX_CELL + 1, torch.nan])
def test_only_cells_are_taken(value, device):
    if device.type != "cpu":
        pytest.skip("an accelerator reports this later")
    with pytest.raises(ValueError, match="whole numbers from 0"):
        CurvePatches(4)(torch.tensor([[0.0, 0, value]]))


def test_padding_is_refused():
    with pytest.raises(ValueError, match="takes no `key_padding_mask`"):
        CurvePatches(4)(torch.zeros(1, 2, 3), key_padding_mask=torch.tensor([[False, True]]))
