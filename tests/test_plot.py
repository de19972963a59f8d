import numpy as np
import pytest
import torch

import pointgraph as pg
from tests.reference import DIM, HEADS, ragged

plot = pytest.importorskip("pointgraph.plot")


@pytest.fixture
def ax():
    from matplotlib.figure import Figure

    return Figure().subplots()


def test_labels_are_coloured_and_drawn_bottom_up(ax):
    pos = torch.tensor([[0.0, 0, 5], [1, 0, 1], [2, 0, 3]])
    plot.cloud(pos, torch.tensor([0, 1, -1]), names=["a", "b"], colors=["red", "blue"], ax=ax)
    assert ax.collections[0].get_offsets()[:, 0].tolist() == [1, 2, 0]
    assert ax.collections[0].get_facecolors()[:, :3].tolist() == [[0, 0, 1], [0.8, 0.8, 0.8], [1, 0, 0]]
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b"]


def test_values_get_a_colour_bar(ax):
    plot.cloud(torch.rand(4, 2), torch.arange(4.0), ax=ax)
    assert sorted(ax.collections[0].get_array()) == [0, 1, 2, 3] and len(ax.figure.axes) == 2


@pytest.mark.parametrize(("neighborhood", "count"), [(pg.KNN(5), 5), (pg.Window(10), 10), (None, 30)], ids=str)
def test_attention_shows_one_points_weights(ax, neighborhood, count):
    x, pos, _ = ragged([30])
    _, weights = pg.Attention(DIM, HEADS, neighborhood=neighborhood)(x, pos=pos, return_attention_weights=True)
    shares = plot.attention(pos, weights, 7, ax=ax).collections[-2].get_array()
    assert len(shares) == count and np.sum(shares) == pytest.approx(1)
