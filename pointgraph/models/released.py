"""The weights that their authors have released, as their repositories describe them.

Read from Pointcept/PointTransformerV3 @ 3229e9b with Pointcept v1.5.1, facebookresearch/sonata @ 18c09ff,
Pointcept/Concerto @ 5b41117, Pointcept/Utonia @ 323e613, prs-eth/LitePT @ 0797098 and YilmazKadir/Volt @ df41b45.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pointgraph.models import class_names
from pointgraph.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Pretrained:
    """Released weights.

    Attributes:
        model: The name of the class that runs them.
        repository: On the Hugging Face Hub.
        file: The checkpoint in that repository.
        license: Its SPDX identifier.
        preprocessing: What the authors feed the model.
        arguments: Keywords of the class's `from_checkpoint`.
        class_names: One for each output, if there is a head and the authors list them.
        head_file: A second file, if the head has its own.
    """

    model: str
    repository: str
    file: str
    license: str
    preprocessing: Preprocessing
    arguments: Mapping[str, object]
    class_names: tuple[str, ...] | None = None
    head_file: str | None = None


class _Dataset(NamedTuple):
    preprocessing: Preprocessing
    voxel_size: float
    class_names: tuple[str, ...] | None


_Entries = Iterator[tuple[str, Pretrained]]
_PTV3 = "PointTransformerV3"
_ROOM, _SWEEP = Preprocessing(("color", "normal"), center="floor"), Preprocessing(("pos", "intensity"))
_DATASETS = {
    "scannet": _Dataset(_ROOM, 0.02, class_names.SCANNET),
    "scannet200": _Dataset(_ROOM, 0.02, class_names.SCANNET200),
    "scannetpp": _Dataset(_ROOM, 0.02, None),  # Its names come only with the data set.
    "structured3d": _Dataset(_ROOM, 0.02, class_names.STRUCTURED3D),
    "nuscenes": _Dataset(_SWEEP, 0.05, class_names.NUSCENES),
    "semantic_kitti": _Dataset(replace(_SWEEP, intensity="unit"), 0.05, class_names.SEMANTIC_KITTI),
    "waymo": _Dataset(replace(_SWEEP, intensity="tanh"), 0.05, class_names.WAYMO),
}
# For each data set, the name of Volt's head in joint training, and the range in metres that sweeps are clipped to.
_VOLT_DATASETS = {
    "scannet": ("ScanNet", None),
    "scannet200": ("ScanNet200", None),
    "scannetpp": ("ScanNet++", None),
    "nuscenes": ("nuScenes", 70.0),
    "semantic_kitti": ("SemanticKITTI", 50.0),
    "waymo": ("Waymo", 75.0),
}


def list_pretrained() -> dict[str, Pretrained]:
    """The released weights that `from_pretrained` loads, by name.

    Example:
        >>> list_pretrained()["sonata"].license
        'CC-BY-NC-4.0'
    """
    return dict([*_ptv3(), *_self_supervised(), *_litept(), *_volt()])


def _segmenter(model: str, repository: str, file: str, dataset: str, **arguments: object) -> Pretrained:
    preprocessing, voxel_size, names = _DATASETS[dataset]
    return Pretrained(model, repository, file, "MIT", preprocessing, {"voxel_size": voxel_size, **arguments}, names)


def _ptv3() -> _Entries:
    for dataset in "scannet", "scannet200", "nuscenes":
        file = f"{dataset}-semseg-pt-v3m1-0-base/model/model_best.pth"
        entry = _segmenter(_PTV3, "Pointcept/PointTransformerV3", file, dataset, variant="ptv3-1.5.1")
        yield f"ptv3_{dataset}", replace(entry, preprocessing=replace(entry.preprocessing, color_range=(-1.0, 1.0)))


def _self_supervised() -> _Entries:
    room = Preprocessing(("pos", "color", "normal"), center="floor")
    arguments = {"variant": "sonata", "voxel_size": 0.02}
    sonata = Pretrained(_PTV3, "facebook/sonata", "sonata.pth", "CC-BY-NC-4.0", room, arguments)
    concerto = replace(sonata, repository="Pointcept/Concerto")
    utonia = replace(
        sonata,
        repository="Pointcept/Utonia",
        file="utonia.pth",
        preprocessing=replace(room, scale=0.5),
        arguments={"variant": "utonia", "voxel_size": 0.01},
    )
    encoders = {
        "sonata": sonata,
        "sonata_small": replace(sonata, file="sonata_small.pth"),
        **{f"concerto_{size}": replace(concerto, file=f"concerto_{size}.pth") for size in ("small", "base", "large")},
        "concerto_large_outdoor": replace(
            concerto,
            file="concerto_large_outdoor.pth",
            preprocessing=replace(room, scale=0.2, center="xy"),
            arguments=arguments | {"voxel_size": 0.01},
        ),
        "utonia": utonia,
        "utonia_outdoor": replace(utonia, preprocessing=replace(room, scale=0.2, center=None)),
    }
    yield from encoders.items()
    names = tuple(name.replace("refridgerator", "refrigerator") for name in class_names.SCANNET)  # As their demos do.
    for name in "sonata", "concerto_large", "utonia":
        probe = f"{name}_linear_prob_head_sc"
        yield probe, replace(encoders[name], head_file=f"{probe}.pth", class_names=names)


def _litept() -> _Entries:
    small = [("small", dataset) for dataset in ("scannet", "structured3d", "nuscenes", "waymo")]
    for size, dataset in [*small, ("base", "structured3d"), ("large", "structured3d")]:
        file = f"{dataset}-semseg-litept-{size}-v1m1/model/model_best.pth"
        yield f"litept_{size}_{dataset}", _segmenter(_PTV3, "prs-eth/LitePT", file, dataset, variant="litept")
    for dataset in "scannet", "scannet200":  # Trained for instances. The head that predicts classes is kept.
        file = f"{dataset}-insseg-litept-small-v1m2/model/model_best.pth"
        entry = _segmenter(_PTV3, "prs-eth/LitePT", file, dataset, variant="litept", ignore="bias_head.")
        yield f"litept_small_{dataset}_insseg", entry


def _volt() -> _Entries:
    runs = {"small": "single_dataset", "small_joint": "joint_training_small", "base_joint": "joint_training_base"}
    unreleased = ("small_joint", "scannetpp"), ("base_joint", "semantic_kitti")
    for name, run in runs.items():
        for dataset, (condition, max_distance) in _VOLT_DATASETS.items():
            if (name, dataset) in unreleased:
                continue
            file = f"Volt_experiments/{run}/{dataset}/model/model_last.pth"
            head = {} if run == "single_dataset" else {"condition": condition}
            entry = _segmenter("Volt", "KadirYilmaz/Volt", file, dataset, **head)
            if max_distance is not None:
                clipped = replace(entry.preprocessing, max_distance=max_distance, z_range=(-4.0, 2.0))
                entry = replace(entry, preprocessing=clipped)
            yield f"volt_{name}_{dataset}", entry
