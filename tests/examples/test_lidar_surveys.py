"""What real deliveries hold: noise, withheld points, feet, waveforms, and checkpoints old or damaged."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

laspy = pytest.importorskip("laspy")
STORED = Path(__file__).parents[1] / "stored/lidar_format_1"


@pytest.fixture(params=["generated", pytest.param("real", marks=pytest.mark.slow)])
def scan(request, lidar, tmp_path):
    from lidar.town import write_town

    if request.param == "real":
        return laspy.read(request.getfixturevalue("scans") / "aerial/test_data_77060_627760_LA93_IGN69.laz")
    write_town(tmp_path / "town.las", seed=9, side=40)
    return laspy.read(tmp_path / "town.las")


@pytest.fixture
def classes(lidar, tmp_path):
    def predict(scan, *options):
        scan.write(tmp_path / "in.las")
        lidar("predict", STORED, tmp_path / "in.las", tmp_path / "out.las", *options)
        return np.array(laspy.read(tmp_path / "out.las").classification)

    return predict


def add_points(scan, count, offset):
    """Copies of random points, moved. Returns which points are new."""
    before = len(scan.points)
    scan.points = scan.points[np.r_[np.arange(before), np.random.default_rng(0).choice(before, count)]]
    is_new = np.arange(len(scan.points)) >= before
    scan.x, scan.y, scan.z = (scan.xyz + is_new[:, None] * offset).T
    return is_new


@pytest.mark.parametrize(
    ("count", "offset", "most_changed"),
    [(60, [0, 0, -15], 0.01), (60, [0, 0, 80], 0.01), (1, [-30_000, 0, 0], 0), (300, [-30_000, -7, -40], 0)],
    ids=["low", "high", "far", "many far"],
)
def test_noise_leaves_the_other_points_alone(scan, classes, count, offset, most_changed):
    clean = classes(scan)
    is_noise = add_points(scan, count, offset)
    assert (classes(scan)[~is_noise] != clean).mean() <= most_changed


@pytest.mark.parametrize(("point_format", "high_code"), [(1, 7), (6, 18)])
def test_noise_is_written_as_noise(scan, classes, point_format, high_code):
    scan = laspy.convert(scan, point_format_id=point_format, file_version="1.4")
    count = len(scan.points)
    add_points(scan, 20, [0, 0, -40])
    scan.points = scan.points[np.r_[np.arange(count + 20), np.arange(5)]]
    scan.z = np.array(scan.z) + np.r_[np.zeros(count + 20), 100 * np.arange(1, 6)]
    assert classes(scan)[count:].tolist() == [7] * 20 + [high_code] * 5


def test_noise_goes_to_a_class_that_lists_it_and_else_is_a_miss(lidar, capsys):
    from lidar.report import print_scores
    from lidar.task import UNSCORED, Task

    assert Task({"ground": [2], "stray": [18, 7]}).noise_label() == 1
    print_scores("", ["a", "b"], torch.tensor([0, 0, 1, UNSCORED]), torch.tensor([0, UNSCORED, 1, 1]))
    assert capsys.readouterr().out.split()[-6:] == ["a", "0.500", "b", "1.000", "mIoU", "0.750"]


def test_withheld_points_are_not_seen_and_keep_their_class(scan, classes):
    clean = classes(scan)
    is_new = add_points(scan, 3000, [0, 0, -1])
    scan.withheld, scan.classification = is_new.astype(np.uint8), np.where(is_new, 7, 0)
    assert np.array_equal(classes(scan), np.r_[clean, [7] * 3000])
    scan.withheld = np.ones(len(is_new), np.uint8)
    assert np.array_equal(classes(scan), scan.classification)


def test_withheld_points_are_not_labels(scan, lidar, tmp_path):
    scan.withheld = np.isin(scan.classification, [2, 6]).astype(np.uint8)
    scan.write(tmp_path / "in.las")
    with pytest.raises(SystemExit, match="no labels"):
        lidar("train", tmp_path / "in.las", "--out", tmp_path, "--classes", "ground=2", "building=6")


def test_heights_in_feet(scan, classes):
    from tests.test_io import geo_keys

    scan = laspy.convert(scan, point_format_id=1, file_version="1.2")
    scan.header.vlrs.clear()
    in_metres = classes(scan)
    scan.z = np.array(scan.z) / 0.3048
    assert (classes(scan, "--vertical-metres-per-unit", 0.3048) != in_metres).mean() < 0.02
    scan.header.vlrs.append(geo_keys({1024: 1, 3072: 26910, 3076: 9001, 4099: 9002}))
    assert (classes(scan) != in_metres).mean() < 0.02


def test_tiles_agree_with_the_whole(scan, classes, monkeypatch):
    whole = classes(scan)
    monkeypatch.setattr("lidar.model._TILE_POINTS", len(whole) * 3 // 4)
    assert (classes(scan) != whole).mean() < 0.001


def test_a_file_that_cannot_be_copied_is_refused_before_the_work(lidar, tmp_path, monkeypatch):
    monkeypatch.delattr("lidar.commands.classify")
    scan = laspy.create()
    scan.add_extra_dim(laspy.ExtraBytesParams("confidence", "u1"))
    scan.write(tmp_path / "in.las")
    with pytest.raises(SystemExit, match="'confidence' of another kind"):
        lidar("predict", STORED, tmp_path / "in.las", tmp_path / "out.las", "--confidence")


def test_units_that_cannot_be_told_are_asked_for_by_their_option(scan, classes):
    from tests.test_io import wkt_record

    expected = classes(scan)
    scan.header.vlrs[:] = [wkt_record("PROJCS[")]
    with pytest.raises(SystemExit, match=r"in\.las .* --metres-per-unit"):
        classes(scan)
    assert np.array_equal(classes(scan, "--metres-per-unit", 1), expected)


@pytest.mark.parametrize("damage", ["zeros", "format", "keys", "shape", "nan"])
def test_a_damaged_checkpoint_is_refused(lidar, tmp_path, damage):
    path = Path(shutil.copy(STORED / "model.pt", tmp_path))
    raw, checkpoint = bytearray(path.read_bytes()), torch.load(path)
    raw[len(raw) // 2 : len(raw) // 2 + 8] = bytes(8)
    changes = {
        "format": {"format": 99},
        "keys": {"settings": {}},
        "shape": {"weights": checkpoint["weights"] | {"head.3.bias": torch.zeros(9)}},
        "nan": {"weights": checkpoint["weights"] | {"head.3.bias": torch.full((3,), torch.nan)}},
    }
    if damage in changes:
        torch.save(checkpoint | changes[damage], path)
    else:
        path.write_bytes(raw)
    with pytest.raises(SystemExit, match=r"model\.pt is damaged"):
        lidar("predict", tmp_path, tmp_path / "in.las", tmp_path / "out.las")


def test_format_1_ignores_the_new_inputs(lidar):
    from lidar.checkpoints import load
    from pointgraph import PointUNet

    checkpoint, network = torch.load(STORED / "model.pt"), load(STORED, torch.device("cpu")).network
    released = PointUNet(**checkpoint["settings"])
    released.load_state_dict(checkpoint["weights"])
    x, pos = torch.randn(300, network.encoder.in_channels), torch.rand(300, 3) * 5
    pos[0] = 0  # Its grid began at the lowest corner.
    torch.testing.assert_close(network(x, pos), released(x[:, :16], pos))
