import re
import signal
import socket
from itertools import count
from pathlib import Path
from types import SimpleNamespace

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


@pytest.fixture
def small_network(lidar, monkeypatch):
    from lidar.model import SETTINGS

    for name, value in {"channels": [16, 16], "depths": 1, "head_size": 8}.items():
        monkeypatch.setitem(SETTINGS, name, value)


@pytest.fixture
def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def check_copy(source, output):
    before, after = laspy.read(source), laspy.read(output)
    assert set(np.unique(after.classification)) <= {2, 5, 6, 7, 18}
    for name in set(before.point_format.dimension_names) - {"classification"}:
        assert np.array_equal(before[name], after[name]), name
    assert np.array_equal(before.xyz, after.xyz) and before.header.parse_crs() == after.header.parse_crs()
    return np.array(after.classification)


@pytest.mark.slow
def test_the_demo_learns(run_example, tmp_path):
    output = run_example("segment_lidar.py")
    assert "generated" in output and float(re.search(r"mIoU +(\S+)", output)[1]) > 0.7
    check_copy(tmp_path / "runs/demo/town_3.laz", tmp_path / "runs/demo/classified.laz")


def test_train_saves_a_model_and_a_picture(lidar, town, tmp_path, capsys, small_network):
    lidar("train", town, "--val", town, "--out", tmp_path / "run", "--minutes", 0.005)
    assert re.findall(r"  (\w+) +\d\.\d+", capsys.readouterr().out) == ["ground", "vegetation", "building", "mIoU"]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["model.pt", "prediction.png"]
    assert torch.load(tmp_path / "run/model.pt", weights_only=True)["format"] == 2


@pytest.mark.slow
def test_torchrun(run_example, town, tmp_path, torchrun):
    output = run_example("segment_lidar.py", "train", town, "--out", "run", "--minutes", "0.05", launcher=torchrun)
    assert output.count("mIoU") == 1 and (tmp_path / "run/model.pt").exists()


@pytest.mark.slow
def test_torchrun_shares_out_a_folder(run_example, town, tmp_path, torchrun):
    for name in "a.las", "b.laz":
        laspy.read(town).write(tmp_path / name)
    output = run_example("segment_lidar.py", "predict", STORED, ".", "out", launcher=torchrun)
    assert sorted(re.findall(r"Wrote out.(\w+\.la.)", output)) == ["a.las", "b.laz", "town.las"]
    assert "Skipped" not in output


def test_a_folder_goes_on_past_bad_files_and_skips_what_is_done(lidar, town, tmp_path):
    (tmp_path / "out").mkdir()
    for name in "bad.las", "done.laz", "notes.txt", "out/done.laz":
        (tmp_path / name).write_text("text")
    with pytest.raises(SystemExit, match=r"bad\.las") as failure:
        lidar("predict", STORED, tmp_path, tmp_path / "out")
    assert "done.laz" not in str(failure.value) and (tmp_path / "out/done.laz").read_text() == "text"
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["done.laz", "town.las"]
    check_copy(town, tmp_path / "out/town.las")


def stop_after(steps, monkeypatch):
    """Press Ctrl-C during that step."""
    from lidar import training

    loss, calls = training._loss, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == steps:
            signal.raise_signal(signal.SIGINT)
        return loss(*arguments)

    monkeypatch.setattr(training, "_loss", interrupted)


def test_ctrl_c_saves_and_keeps_the_earlier_model(lidar, town, tmp_path, small_network, monkeypatch):
    (tmp_path / "model.pt").write_text("earlier")
    stop_after(2, monkeypatch)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit, match="130"):
        lidar("train", town, "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.glob("model.*.pt")] == ["earlier"]
    assert signal.getsignal(signal.SIGINT) is handler
    lidar("predict", tmp_path, town, tmp_path / "out.las")
    check_copy(town, tmp_path / "out.las")


def paint(path):
    """Give a fifth of the ground the code 64 and a tenth the code 11, which only two fields reveal."""
    scan = laspy.read(path)
    draws = np.random.default_rng(0).random(len(scan.points)) + (np.array(scan.classification) != 2)
    scan.classification = np.select([draws < 0.2, draws < 0.3], [64, 11], np.array(scan.classification, int))
    scan.add_extra_dim(laspy.ExtraBytesParams("width", "f4"))
    scan.intensity, scan.width = np.where(draws < 0.2, 40_000, 900), np.where(scan.classification == 11, 7.0, 2.0)
    scan.write(path)
    return np.array(scan.classification)


@pytest.mark.slow
def test_own_classes_are_learnt_from_own_features(lidar, town, tmp_path, small_network, monkeypatch):
    monkeypatch.setattr("lidar.training.time", SimpleNamespace(monotonic=count(1).__next__))  # A step takes a second.
    truth = paint(town)
    task = "--classes", "paint=64", "road=11,10", "other", "--features", "intensity", "width"
    lidar("train", town, "--out", tmp_path, "--minutes", 3, *task)
    lidar("predict", tmp_path, town, tmp_path / "out.las")
    codes = np.array(laspy.read(tmp_path / "out.las").classification)
    assert (codes == np.where(truth > 6, truth, 1)).mean() > 0.95


def test_a_stored_checkpoint_with_own_classes_and_features(lidar, town, tmp_path):
    truth, stored = paint(town), STORED.with_name("lidar_format_2")
    lidar("predict", stored, town, tmp_path / "out.las", "--confidence")
    copy = laspy.read(tmp_path / "out.las")
    is_right = copy.classification == np.select([truth == 11, truth > 6], [1, 64], truth.astype(int))
    assert is_right.mean() > 0.97 and copy.confidence[is_right].mean() > copy.confidence[~is_right].mean()
    assert copy.confidence.min() >= 0 and copy.confidence.max() <= 1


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "1.0_0.las",
        "autzen-thin-srs.las",
        "autzen_trim.laz",
        "extrabytes.las",
        "simple.copc.laz",
        "simple.las",
        "test1_4.las",
    ],
)
def test_every_format(lidar, scans, tmp_path, name):
    lidar("predict", STORED, scans / "formats" / name, tmp_path / name)
    check_copy(scans / "formats" / name, tmp_path / name)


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
        "and not the input": ("predict", STORED, tmp_path, tmp_path),
        "no dimension 'red'": ("train", town, "--out", tmp_path, "--features", "rgb"),
        "cannot take 'classification'": ("train", town, "--out", tmp_path, "--features", "classification"),
        "code 2 twice": ("train", town, "--out", tmp_path, "--classes", "a=2", "b=2,3"),
        "names 'a' twice": ("train", town, "--out", tmp_path, "--classes", "a=2", "a=3"),
        "NAME=CODE": ("train", town, "--out", tmp_path, "--classes", "a=2", "b=256"),
        "at least two": ("train", town, "--out", tmp_path, "--classes", "a=2"),
        "damaged or not a checkpoint": ("predict", tmp_path, town, tmp_path / "out.las"),
    }.items():
        with pytest.raises(SystemExit, match=message):
            lidar(*arguments)
    assert town.read_bytes() == original


def test_a_failed_write_leaves_the_old_file(lidar, tmp_path):
    from pointgraph.io.files import atomically

    (tmp_path / "model.pt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomically(tmp_path / "model.pt") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
