import re
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

laspy = pytest.importorskip("laspy")
STORED = Path(__file__).parents[1] / "stored/lidar_format_1"


@pytest.fixture
def town(lidar, tmp_path):
    from lidar.town import write_town

    write_town(tmp_path / "town.las", seed=9, side=25)
    return tmp_path / "town.las"


def check_copy(source, output):
    before, after = laspy.read(source), laspy.read(output)
    assert set(np.unique(after.classification)) <= {2, 5, 6}
    for name in set(before.point_format.dimension_names) - {"classification"}:
        assert np.array_equal(before[name], after[name]), name
    assert np.array_equal(before.xyz, after.xyz) and before.header.parse_crs() == after.header.parse_crs()
    return np.array(after.classification)


@pytest.mark.slow
def test_the_demo_learns(run_example, tmp_path):
    output = run_example("segment_lidar.py")
    assert "generated" in output and float(re.search(r"mIoU +(\S+)", output)[1]) > 0.7
    check_copy(tmp_path / "runs/demo/town_3.laz", tmp_path / "runs/demo/classified.laz")


def test_train_saves_a_model_and_a_picture(lidar, town, tmp_path, capsys, monkeypatch):
    from lidar.model import SETTINGS

    for name, value in {"channels": [16, 16], "depths": 1, "head_size": 8}.items():
        monkeypatch.setitem(SETTINGS, name, value)
    lidar("train", town, "--val", town, "--out", tmp_path / "run", "--minutes", 0.005)
    assert re.findall(r"  (\w+) +\d\.\d+", capsys.readouterr().out) == ["ground", "vegetation", "building", "mIoU"]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["model.pt", "prediction.png"]
    assert torch.load(tmp_path / "run/model.pt", weights_only=True)["format"] == 1


@pytest.mark.slow
def test_torchrun(run_example, town, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    output = run_example("segment_lidar.py", "train", town, "--out", "run", "--minutes", "0.05", launcher=launcher)
    assert output.count("mIoU") == 1 and (tmp_path / "run/model.pt").exists()


def test_a_stored_checkpoint_still_classifies_and_ignores_the_inputs_classes(lidar, town, tmp_path):
    scan = laspy.read(town)
    truth = np.array(scan.classification)
    scan.classification = np.zeros_like(truth)
    scan.write(tmp_path / "blank.las")
    results = []
    for source in town, tmp_path / "blank.las":
        lidar("predict", STORED, source, tmp_path / "out.laz")
        results.append(check_copy(source, tmp_path / "out.laz"))
    assert np.array_equal(*results) and (results[0] == truth).mean() > 0.97


@pytest.mark.parametrize("name", ["autzen_trim.laz", "extrabytes.las", "simple.copc.laz", "simple.las", "test1_4.las"])
def test_every_format(lidar, scans, tmp_path, name):
    lidar("predict", STORED, scans / "formats" / name, tmp_path / name)
    check_copy(scans / "formats" / name, tmp_path / name)


def test_feet_become_metres(lidar, scans):
    from lidar.scans import points_of, read_scan

    scan = read_scan(scans / "formats/autzen_trim.laz")
    assert np.allclose(points_of(scan, None).pos.numpy(), scan.xyz * 0.3048)


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize(
    ("kept", "cause"), [(0, "is empty"), (100, "truncated"), (375 + 30 * 50, "truncated"), (-7, "truncated")]
)
def test_a_damaged_file_is_named(lidar, town, tmp_path, suffix, kept, cause):
    path = tmp_path / f"cut.{suffix}"
    laspy.read(town).write(path)
    path.write_bytes(path.read_bytes()[: kept if kept >= 0 else kept * 50])
    with pytest.raises(SystemExit, match=f"cut.{suffix} .*{cause}"):
        lidar("predict", STORED, path, tmp_path / "out.las")
    assert not (tmp_path / "out.las").exists()


def test_other_mistakes_are_named(lidar, town, tmp_path):
    original, scan = town.read_bytes(), laspy.read(town)
    scan.classification = np.ones(len(scan.points), np.uint8)
    scan.write(tmp_path / "unlabelled.las")
    laspy.create().write(tmp_path / "none.las")
    (tmp_path / "link.las").symlink_to(town)
    (tmp_path / "model.pt").write_bytes((STORED / "model.pt").read_bytes()[:999])
    for message, arguments in {
        "no labels": ("train", tmp_path / "unlabelled.las", "--out", tmp_path),
        "holds no points": ("train", tmp_path / "none.las", "--out", tmp_path),
        "No such file": ("train", tmp_path / "missing.las", "--out", tmp_path),
        "never overwritten": ("predict", STORED, town, tmp_path / "link.las"),
        "damaged or not a checkpoint": ("predict", tmp_path, town, tmp_path / "out.las"),
    }.items():
        with pytest.raises(SystemExit, match=message):
            lidar(*arguments)
    assert town.read_bytes() == original


def test_a_failed_write_leaves_the_old_file(lidar, tmp_path):
    from lidar.scans import atomically

    (tmp_path / "model.pt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomically(tmp_path / "model.pt") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
