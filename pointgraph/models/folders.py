"""The folder that holds a saved model: `config.json` and `model.safetensors`.

Two files cannot be replaced at once. So the config goes first and names its weights' checksum, and the earlier config
stays beside it until the weights have followed. Wherever a save stops, one of the two describes the weights.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from pointgraph.models.files import reading

FORMAT = 1
CONFIG, WEIGHTS, _EARLIER_CONFIG = "config.json", "model.safetensors", ".config.json.earlier"
Record = dict[str, object]


def write(folder: Path, record: Record, weights: Mapping[str, Tensor]) -> None:
    """Write both files, or leave those that are there. Other files in `folder` stay."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # safetensors refuses views and tied weights.
    tensors = {key: weight.detach().to("cpu", copy=True).contiguous() for key, weight in weights.items()}
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".saving-") as name:
            staged = Path(name)
            save_file(tensors, staged / WEIGHTS, metadata={"format": "pt"})
            record = {"format_version": FORMAT, **record, "sha256": _checksum(staged / WEIGHTS)}
            (staged / CONFIG).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
            shutil.copymode(staged / CONFIG, staged / WEIGHTS)  # safetensors lets only the owner read.
            _commit(staged, folder)
    except (OSError, SafetensorError) as error:
        raise OSError(f"the model was not saved in {folder}: {error}") from error
    finally:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _commit(staged: Path, folder: Path) -> None:
    config, earlier = folder / CONFIG, folder / _EARLIER_CONFIG
    if (current := _config_file(folder)).exists():
        shutil.copy(current, staged / _EARLIER_CONFIG)
    for path in staged.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    if had_config := current.exists():
        os.replace(staged / _EARLIER_CONFIG, earlier)
    try:
        os.replace(staged / CONFIG, config)
        os.replace(staged / WEIGHTS, folder / WEIGHTS)
    finally:
        if not (staged / WEIGHTS).exists():
            earlier.unlink(missing_ok=True)
        elif had_config:
            os.replace(earlier, config)
        else:
            config.unlink(missing_ok=True)


def read_record(folder: Path) -> Record:
    """What the config of `folder` says, once its format is known to be ours."""
    if not (path := _config_file(folder)).is_file():
        raise FileNotFoundError(f"{folder} holds no saved model: {CONFIG} is missing")
    record = _parse(path)
    if not isinstance(version := record.get("format_version"), int):
        raise ValueError(f"{path} has no `format_version`, so pointgraph's `save_pretrained` did not write it")
    if version > FORMAT:
        raise ValueError(f"{path} has the newer format {version}, and this version reads {FORMAT}; upgrade pointgraph")
    return record


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The state dict in `folder`."""
    from safetensors.torch import load_file

    if not (path := folder / WEIGHTS).is_file():
        raise FileNotFoundError(f"{folder} holds no saved model: {WEIGHTS} is missing")
    with reading(path):
        return load_file(path)


def check_weights(folder: Path, record: Record) -> None:
    """Refuse weights other than those that were saved with `record`."""
    if "sha256" in record and record["sha256"] != _checksum(folder / WEIGHTS):
        raise ValueError(
            f"{folder / WEIGHTS} is damaged, or was not saved with this {CONFIG}; if you changed it on purpose, "
            "delete `sha256` from the config"
        )


def _config_file(folder: Path) -> Path:
    earlier, weights = folder / _EARLIER_CONFIG, folder / WEIGHTS
    was_interrupted = earlier.exists() and weights.exists() and _parse(earlier).get("sha256") == _checksum(weights)
    return earlier if was_interrupted else folder / CONFIG


def _parse(path: Path) -> Record:
    with reading(path):
        return {**json.loads(path.read_bytes())}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
