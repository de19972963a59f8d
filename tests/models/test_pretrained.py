"""The released models' table and preprocessing, against their authors' code (see `tests/data/README.md`)."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch_geometric.data import Batch, Data

import pointgraph as pg
from tests.models.hub import put, stand_in, use_local_cache
from tests.models.ptv3_cases import DATA, state_dict
from tests.reference import close

AUTHORS = json.loads(gzip.decompress((DATA / "pretrained.json.gz").read_bytes()))
RELEASED = pg.list_pretrained()
ROOM = RELEASED["sonata"].preprocessing


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return use_local_cache(tmp_path / "hub", monkeypatch)


@pytest.fixture
def sonata(hub):
    return put(stand_in("sonata", 9), hub("facebook/sonata") / "sonata.pth")


def scan(name="sonata"):
    data = Data(**{key: torch.tensor(value, dtype=torch.float64) for key, value in AUTHORS["scan"].items()})
    data.intensity *= AUTHORS["models"][name]["highest_intensity"]
    return data


def test_the_names_are_those_of_the_authors_tables():
    assert RELEASED.keys() == AUTHORS["models"].keys()


@pytest.mark.parametrize("name", RELEASED)
def test_an_entry_agrees_with_its_authors(name):
    entry, authors, data = RELEASED[name], AUTHORS["models"][name], scan(name)
    out = entry.preprocessing(data)
    close(out.x, torch.tensor(authors["x"]), 1e-5)
    close(out.pos.float(), torch.tensor(authors["pos"]), 1e-5)
    assert data.x is None and data.pos.equal(scan().pos)
    assert entry.arguments["voxel_size"] == authors["voxel_size"]
    assert entry.arguments.get("condition") == authors.get("condition")
    assert entry.file == authors.get("file", entry.file)
    assert (entry.class_names and list(entry.class_names)) == authors["class_names"]


@pytest.mark.parametrize("name", [name for name in RELEASED if RELEASED[name].model == "PointTransformerV3"])
def test_a_name_brings_its_weights_preprocessing_classes_and_licence(name, hub, caplog):
    entry, data = RELEASED[name], scan(name)
    x, pos = torch.tensor(AUTHORS["models"][name]["x"]), entry.preprocessing(data).pos
    saved = stand_in(entry.arguments["variant"], x.shape[1], entry.class_names and len(entry.class_names))
    expected = pg.PointTransformerV3.from_checkpoint(
        saved, entry.arguments["variant"], voxel_size=entry.arguments["voxel_size"]
    )
    if entry.head_file:
        head = {key: saved["state_dict"].pop(key) for key in ("seg_head.weight", "seg_head.bias")}
        put({"config": {}, "state_dict": head}, hub(entry.repository) / entry.head_file)
    if "insseg" in name:
        saved["state_dict"]["bias_head.0.weight"] = torch.ones(3, 3)
    put(saved, hub(entry.repository) / entry.file)
    model = pg.from_pretrained(name)
    assert model.config == expected.config and model.class_names == entry.class_names and not model.training
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    close(model.preprocess(data).x, x, 1e-5)
    assert model.preprocess(data).pos.equal(pos)
    assert ("CC-BY-NC-4.0" in caplog.text) == name.startswith(("sonata", "concerto", "utonia"))


@pytest.mark.parametrize("name", [name for name in RELEASED if RELEASED[name].model == "Volt"])
def test_a_name_of_volt_brings_its_data_sets_head(name, hub):
    entry, authors = RELEASED[name], AUTHORS["models"][name]
    shapes = json.loads(gzip.decompress((DATA / "volt.json.gz").read_bytes()))["with a head"]
    shapes = {key: shape for key, shape in shapes.items() if key.startswith("backbone.")}
    shapes["backbone.tokenizer.proj.weight"][1] = 125 * len(authors["x"][0])
    heads = ["Other", authors["condition"]] if authors["condition"] else ["Default"]
    classes = len(entry.class_names or range(100))
    for head in heads:
        shapes |= {f"seg_heads.{head}.weight": [classes, 16], f"seg_heads.{head}.bias": [classes]}
    weights = state_dict(shapes)
    put({"state_dict": {}, "ema_state_dict": weights}, hub(entry.repository) / entry.file)
    model = pg.from_pretrained(name)
    assert model.head.weight.equal(weights[f"seg_heads.{heads[-1]}.weight"]) and model.class_names == entry.class_names
    assert model.voxel_size == authors["voxel_size"] and model.predict(scan(name)).shape == (24, classes)
    with pytest.raises(TypeError, match=r"Volt\.from_pretrained"):
        pg.PointTransformerV3.from_pretrained(name)


def test_views_turn_the_coordinates_and_estimated_normals_that_preprocessing_put_in_x(sonata):
    model, color = pg.from_pretrained("sonata", out_channels=3), torch.randint(256, (200, 3))
    pos = torch.rand(200, 3, dtype=torch.float64) * 0.3
    model.preprocessing = replace(ROOM, center=None)
    views = [model(model.preprocess(Data(pos=pos * torch.tensor([turn, turn, 1]), color=color))) for turn in (1, -1)]
    close(model.predict(Data(pos=pos, color=color), views=2), (views[0] + views[1]) / 2, 1e-4)


def test_what_a_name_brought_is_saved_with_the_model(sonata, caplog):
    model = pg.from_pretrained("sonata", out_channels=2)
    model.class_names = ["ground", "other"]
    model.save_pretrained("tuned")
    caplog.clear()
    loaded = pg.from_pretrained("tuned")
    assert loaded.preprocessing == ROOM and loaded.class_names == ("ground", "other")
    assert "CC-BY-NC-4.0" in caplog.text
    assert pg.from_pretrained("tuned", out_channels=3).class_names is None
    assert pg.from_pretrained("tuned", out_channels=None).class_names is None


def test_a_repository_that_holds_a_saved_model(hub):
    model = pg.PointEncoder(4, 3, 0.1, (16,), 1)
    model.save_pretrained(hub("owner/model"))
    torch.testing.assert_close(pg.from_pretrained("owner/model").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("Sonatta", ValueError, r"nearest names are \['sonata'"),
        ("concerto_base", OSError, "concerto_base.pth of Pointcept/Concerto is not cached.*network"),
        ("runs/best", FileNotFoundError, "no folder runs/best.*could not be downloaded"),
        ("./runs/best", FileNotFoundError, "no folder runs/best$"),
        (__file__, NotADirectoryError, "from_checkpoint"),
        (None, TypeError, "`source`"),
    ],
    ids=["name", "network", "repository", "folder", "file", "type"],
)
def test_a_source_that_cannot_be_had(source, error, cause, hub):
    with pytest.raises(error, match=cause):
        pg.from_pretrained(source)


def test_a_folder_with_a_released_name_is_not_mistaken_for_it(sonata):
    pg.from_pretrained("sonata", out_channels=2).save_pretrained("sonata")
    with pytest.raises(ValueError, match="both a released model and a folder"):
        pg.from_pretrained("sonata")
    assert pg.from_pretrained("./sonata").config["out_channels"] == 2


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_truncated_download_is_named(kept, sonata):
    sonata.write_bytes(sonata.read_bytes()[: int(kept * sonata.stat().st_size)])
    with pytest.raises(ValueError, match=r"sonata\.pth is truncated or damaged"):
        pg.from_pretrained("sonata")


def test_missing_normals_are_estimated():
    floor = torch.cat([torch.rand(50, 2), torch.zeros(50, 1)], dim=1)
    out = ROOM(Data(pos=floor, color=torch.full((50, 3), 255, dtype=torch.uint8)))
    close(out.x[:, 3:], torch.tensor([1.0, 1, 1, 0, 0, 1]).expand(50, 6))


def test_clouds_are_preprocessed_apart_and_a_georeference_is_lost():
    near, far = scan(), scan()
    far.pos = far.pos + torch.tensor([6e5, 6e6, 300], dtype=torch.float64)
    batch, expected = Batch.from_data_list([near, far]), ROOM(near).x
    close(ROOM(batch)[1].x, expected, 1e-5)
    rows = torch.randperm(batch.num_nodes)
    mixed = Data(**{key: batch[key][rows] for key in ("pos", "color", "normal", "batch")})
    close(ROOM(mixed).x, expected.repeat(2, 1)[rows], 1e-5)


def test_a_scan_without_points():
    assert ROOM(Data(pos=torch.empty(0, 3), color=torch.empty(0, 3))).x.shape == (0, 9)


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("sonata", "color", None, "needs `data.color`"),
        ("sonata", "pos", None, "needs `data.pos`"),
        ("sonata", "color", [[65535] * 3] * 24, "between 0 and 255"),
        ("sonata", "normal", [[0.0] * 3] * 5, r"`data.normal` must have shape \(N, 3\)"),
        ("sonata", "pos", [[torch.nan] * 3] * 24, "NaN"),
        ("ptv3_nuscenes", "intensity", None, "needs `data.intensity`"),
        ("volt_small_semantic_kitti", "intensity", [200] * 24, "between 0 and 1,"),
    ],
)
def test_an_attribute_that_is_missing_or_wrong_is_named(name, key, value, cause):
    data = scan()
    data[key] = value and torch.tensor(value)
    with pytest.raises(ValueError, match=cause):
        RELEASED[name].preprocessing(data)


def test_colours_from_0_to_1_are_noticed():
    with pytest.warns(UserWarning, match="0 to 255"):
        ROOM(Data(pos=torch.rand(20, 3), color=torch.rand(20, 3)))


def test_a_model_without_preprocessing_says_so():
    with pytest.raises(ValueError, match="no `preprocessing`"):
        pg.PointEncoder(4, 3, 0.1, (16,), 1).preprocess(scan())


@pytest.mark.slow
def test_importing_the_package_leaves_the_hub_client_and_safetensors_alone():
    program = "import sys, torch_geometric; old = set(sys.modules); import pointgraph; print(set(sys.modules) - old)"
    imported = subprocess.check_output([sys.executable, "-c", program], cwd=DATA.parents[1], text=True)
    assert (
        "pointgraph.models.saving" in imported and "huggingface_hub" not in imported and "safetensors" not in imported
    )
