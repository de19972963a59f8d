import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pointgraph as pg
from tests.reference import ragged


def farthest(pos, count, first=0):
    gaps, chosen = torch.full((len(pos),), torch.inf, dtype=torch.float64), [first]
    while len(chosen) < count:
        gaps = gaps.minimum((pos.double() - pos[chosen[-1]].double()).square().sum(1))
        gaps[chosen[-1]] = -1
        chosen.append(int(gaps.argmax()))
    return chosen[:count]


@given(
    st.lists(st.integers(0, 150), min_size=1, max_size=3),
    st.sampled_from([2, 3, 9]),
    st.booleans(),
    st.integers(0, 160),
)
def test_fps_equals_the_plain_algorithm(sizes, dims, on_grid, count):
    _, _, batch = ragged(sizes, shuffle=True)
    pos = torch.randint(4, (len(batch), dims)).float() if on_grid else torch.randn(len(batch), dims)
    expected = []
    for cloud, size in enumerate(sizes):
        rows = (batch == cloud).nonzero()[:, 0]
        expected += rows[farthest(pos[rows], min(count, size))].tolist()
    assert pg.fps(pos, batch, num_samples=count, random_start=False).tolist() == expected


def test_a_large_cloud_from_a_random_start():
    pos = torch.randn(20_000, 3)
    rows = pg.fps(pos, ratio=0.01)
    assert rows.tolist() == farthest(pos, 200, int(rows[0]))
    assert len({int(pg.fps(pos, num_samples=1)) for _ in range(5)}) == 5
    torch.manual_seed(0)
    assert pg.fps(torch.randn(20_000, 3), ratio=0.01).equal(rows)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [5, 0, 4]),
        ({"ratio": 0.3}, [3, 0, 3]),
        ({"ratio": [1.0, 0.5, 0.01]}, [10, 0, 1]),
        ({"num_samples": [2, 5, 99]}, [2, 0, 7]),
    ],
)
def test_counts(options, counts):
    _, pos, batch = ragged([10, 0, 7])
    options = {name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()}
    for clouds in {"batch": batch}, {"ptr": [0, 10, 10, 17]}:
        assert batch[pg.fps(pos, **clouds, **options)].bincount().tolist() == counts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 2}, "at most 1"),
        ({"ratio": 0.5, "num_samples": 1}, "not both"),
        ({"ptr": [0, 99]}, "`ptr` must rise"),
        ({"num_samples": -1}, "at least 0"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pg.fps(torch.rand(5, 3), **options)


@pytest.mark.cluster
@pytest.mark.parametrize("ratio", [0.1, 0.3, 0.7, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_are_torch_clusters(ratio, dtype):
    import torch_cluster

    _, pos, batch = ragged([10, 50, 7, 100], dtype=dtype)
    expected = torch_cluster.fps(pos, batch, ratio, random_start=False)
    assert pg.fps(pos, batch, ratio, random_start=False).equal(expected)
    assert pg.fps(pos, batch * 2, ratio, random_start=False, backend="torch_cluster").equal(expected)
