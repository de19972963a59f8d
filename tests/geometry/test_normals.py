import contextlib

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import pointgraph as pg
from tests.reference import nearest, ragged

GEO = [6e5, 6e6, 300.0]


@pytest.fixture(params=[contextlib.nullcontext, pg.disable_kernels], ids=["kernel", "plain"])
def either_way(request):
    with request.param():
        yield


def by_svd(pos, k, batch=None):
    """Facing upwards."""
    query, neighbor = nearest(pos, pos, k, batch, batch, loop=True)
    groups = pos.double()[neighbor].split(query.bincount().tolist())
    normals = torch.stack([torch.linalg.svd(group - group.mean(0)).Vh[2] for group in groups])
    return normals * normals[:, 2:].sign()


def assert_close(normals, expected, tolerance=1e-7):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand_as(normals)
    torch.testing.assert_close(normals.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("k", [3, 16, 300])
def test_normals_are_those_of_the_best_plane_in_each_cloud(k, either_way):
    _, pos, batch = ragged([120, 0, 5, 40], shuffle=True)
    normals = pg.estimate_normals(pos, k, batch)
    assert normals.dtype == torch.float32
    assert_close(normals, by_svd(pos, k, batch))


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_neither_a_georeference_nor_the_unit_matters(scale, either_way):
    pos, geo = torch.randint(1024, (200, 3)).double() / 1024, torch.tensor(GEO, dtype=torch.float64)
    assert_close(pg.estimate_normals((pos + geo) * scale), by_svd(pos, 16), 1e-7 if scale == 1 else 1e-5)


def test_normals_face_their_viewpoints(either_way):
    sphere = torch.nn.functional.normalize(torch.randn(500, 3, dtype=torch.float64))
    pos = sphere + torch.tensor(GEO, dtype=torch.float64) + 0.25
    inwards = pg.estimate_normals(pos, towards=[each + 0.25 for each in GEO])
    assert (inwards * sphere).sum(1).max() < -0.95
    assert_close(pg.estimate_normals(pos, towards=pos + sphere), -inwards)


def test_a_wall_keeps_its_normal_though_it_faces_neither_up_nor_down(either_way):
    wall = torch.rand(50, 3, dtype=torch.float64) * torch.tensor([1, 0, 1])
    assert_close(pg.estimate_normals(wall), [0, 1, 0])
    assert_close(pg.estimate_normals(wall, towards=wall), [0, 1, 0])
    assert_close(pg.estimate_normals(wall, towards=(1e6, -1e-3, 0)), [0, -1, 0])


@pytest.mark.parametrize(
    ("step", "expected"),
    [([3, 0, 4], [-0.8, 0, 0.6]), ([1, 1, 0], [0, 0, 1]), ([0, 0, 1], [1, 0, 0]), ([0, 0, 0], [0, 0, 1])],
)
@pytest.mark.parametrize("count", [2, 40])
def test_lines_and_duplicates_face_up_as_far_as_they_can(step, expected, count, either_way):
    assert_close(pg.estimate_normals(torch.arange(count)[:, None] * torch.tensor(step) + 6_000_000), expected)


def test_a_thin_strip_is_not_taken_for_a_line(either_way):
    along, across = torch.tensor([[1.0, 0, 0], [0, 0.6, 0.8]], dtype=torch.float64)
    pos = torch.rand(16, 1) * along + 1e-4 * torch.rand(16, 1) * across
    assert_close(pg.estimate_normals(pos), [0, -0.8, 0.6], 1e-6)


def test_one_point_and_none(either_way):
    assert_close(pg.estimate_normals(torch.ones(1, 3), towards=(4, 5, 1)), [0.6, 0.8, 0])
    assert_close(pg.estimate_normals(torch.rand(3, 3), batch=torch.tensor([4, 0, 2])), [0, 0, 1])
    assert pg.estimate_normals(torch.empty(0, 3), towards=(0, 0, 0)).shape == (0, 3)
    assert pg.estimate_normals(torch.empty(0, 3), batch=torch.empty(0, dtype=torch.long)).shape == (0, 3)


def test_autocast_and_gradients_do_not_reach_them(device, either_way):
    pos = torch.rand(3, 60, requires_grad=True).t()
    with torch.autocast(device.type, torch.bfloat16):
        normals = pg.estimate_normals(pos)
    assert not normals.requires_grad
    assert_close(normals, by_svd(pos.detach(), 16))


@pytest.mark.triton
def test_on_the_gpus_search(triton_kernels):
    _, pos, batch = ragged([30, 5], shuffle=True)
    assert_close(pg.estimate_normals(pos, 8, batch), by_svd(pos, 8, batch))


@pytest.mark.slow
def test_compiled_at_one_size_and_run_at_another():
    compiled = torch.compile(pg.estimate_normals, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in [40, 24], [70, 30]:
        _, pos, batch = ragged(sizes, shuffle=True)
        assert_close(compiled(pos, batch=batch), by_svd(pos, 16, batch))


@pytest.mark.parametrize("name", ["room", "sweep"])
def test_no_plane_fits_a_real_scan_better(name, scans, either_way):
    pos = np.load(scans / "scans" / f"{name}.npy")[:8000].astype(np.float64)
    normals = pg.estimate_normals(torch.as_tensor(pos)).numpy(force=True)
    distances, rows = KDTree(pos).query(pos, 17)
    offsets = pos[rows[:, :16]] - pos[rows[:, :16]].mean(1, keepdims=True)
    residuals, spreads = np.square(offsets @ normals[:, :, None]).sum((1, 2)), np.linalg.svd(offsets)[1] ** 2
    is_decided = distances[:, 15] < distances[:, 16]
    assert is_decided.sum() > 1000 and (residuals <= spreads[:, 2] + 1e-9 * spreads[:, 0])[is_decided].all()
    assert np.allclose(np.linalg.norm(normals, axis=1), 1) and (normals[:, 2] >= 0).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pos": torch.ones(5, 2)}, r"shape \(N, 3\)"),
        ({"pos": torch.full((5, 3), torch.nan)}, "`pos`.*NaN"),
        ({"k": 2}, "`k`"),
        ({"batch": torch.zeros(4, dtype=torch.long)}, "`batch`"),
        ({"towards": torch.ones(2, 3)}, r"viewpoints\[batch\]"),
        ({"towards": (0, 0, torch.inf)}, "`towards`.*infinite"),
        ({"towards": "up"}, "`towards`"),
    ],
)
def test_mistakes_get_a_clear_error(arguments, message, either_way):
    with pytest.raises((ValueError, TypeError), match=message):
        pg.estimate_normals(**{"pos": torch.rand(5, 3, device="cpu")} | arguments)
