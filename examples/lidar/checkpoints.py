"""`model.pt`, in today's format and the one before."""

import io
import zipfile
from dataclasses import asdict
from pathlib import Path

import torch
from torch.nn.functional import pad

from lidar.features import NUM_FEATURES
from lidar.model import Model
from lidar.task import DEFAULT_CLASSES, InputError, Task
from pointgraph import PointUNet
from pointgraph.io.files import atomically

FORMAT = 2
NAME = "model.pt"
_STEM = "encoder.stem.weight"


def save(model: Model, folder: Path) -> None:
    """Write the checkpoint in one step, so that a failure leaves the last one whole."""
    contents = io.BytesIO()  # On a full disk, `torch.save` would hide the system's error behind its own.
    weights, task = model.network.state_dict(), asdict(model.task)
    torch.save({"format": FORMAT, "settings": model.settings, "task": task, "weights": weights}, contents)
    with atomically(folder / NAME) as file:
        file.write(contents.getbuffer())


def load(folder: Path, device: torch.device) -> Model:
    """The model that `save` wrote, in this release or an earlier one."""
    path = folder / NAME
    contents = io.BytesIO(path.read_bytes())
    try:
        model = _unpack(contents)
    except Exception as error:  # Damage surfaces as any error.
        raise InputError(f"{path} is damaged or not a checkpoint of this example: {error}") from error
    model.network.to(device)
    return model


def _unpack(contents: io.BytesIO) -> Model:
    if damaged := zipfile.ZipFile(contents).testzip():  # `torch.load` does not look at the checksums.
        raise ValueError(f"the checksum of {damaged} is wrong")
    contents.seek(0)
    checkpoint = torch.load(contents, map_location="cpu", weights_only=True)
    if checkpoint["format"] == 1:
        checkpoint = _from_format_1(checkpoint)
    if checkpoint["format"] != FORMAT:
        raise ValueError(f"its format is {checkpoint['format']}, and this release reads up to {FORMAT}")
    network = PointUNet(**checkpoint["settings"])
    network.load_state_dict(checkpoint["weights"])
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ValueError("some weights are not finite")
    return Model(network, checkpoint["settings"], Task(**checkpoint["task"]))


def _from_format_1(old: dict) -> dict:
    """Its inputs are the first of today's, so the rest get zero weights."""
    stem = old["weights"][_STEM]
    return {
        "format": 2,
        "settings": old["settings"] | {"in_channels": NUM_FEATURES, "origin": 0.0},
        "task": {"classes": DEFAULT_CLASSES},
        "weights": old["weights"] | {_STEM: pad(stem, (0, NUM_FEATURES - stem.shape[1]))},
    }
