"""A Hugging Face cache of small stand-ins for released files, with the network switched off."""

import re

import torch
from huggingface_hub import constants

from tests.models.ptv3_cases import CASES, state_dict

COMMIT = "0" * 40


def use_local_cache(cache, monkeypatch):
    """Returns a function that gives the folder of a repository's files."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(repository):
        root = cache / f"models--{repository.replace('/', '--')}"
        (root / "snapshots" / COMMIT).mkdir(parents=True, exist_ok=True)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs/main").write_text(COMMIT)
        return root / "snapshots" / COMMIT

    return snapshot


def stand_in(case, in_channels, classes=None):
    """A small checkpoint of the authors' class, with this many inputs and, if `classes` is given, a head."""
    shapes = {
        key: [*shape[:-1], in_channels] if re.search(r"stem\.(conv|linear)\.weight", key) else shape
        for key, shape in CASES[case]["shapes"].items()
    }
    head = {key: shapes.pop(key) for key in list(shapes) if key.startswith("seg_head.")}
    if classes is not None:
        width = head["seg_head.weight"][1] if head else sum(CASES[case]["config"]["enc_channels"])
        shapes |= {"seg_head.weight": [classes, width], "seg_head.bias": [classes]}
    return {"config": dict(CASES[case]["config"]), "state_dict": state_dict(shapes)}


def put(checkpoint, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, path)
    return path
