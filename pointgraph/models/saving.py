"""From a model to what its folder holds, and back."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from pointgraph.models import folders
from pointgraph.models.config import Config, Omitted, name_of
from pointgraph.models.files import reading
from pointgraph.models.preprocessing import Preprocessing
from pointgraph.models.weights import Arguments, check_fit
from pointgraph.patterns import KNN, CurvePatches, Global, Radius, Window
from pointgraph.runtime.checks import describe

if TYPE_CHECKING:
    from pointgraph.models.backbone import Backbone

# All that a config can have built.
_DATACLASSES: dict[str, type] = {
    kind.__name__: kind for kind in (KNN, Radius, Window, Global, CurvePatches, Preprocessing)
}


class Saved(NamedTuple):
    """What a folder's config says of its model."""

    model: str
    arguments: Arguments
    omitted: Mapping[str, str]
    """The name of each argument's value that JSON could not hold."""
    preprocessing: Preprocessing | None
    class_names: tuple[str, ...] | None
    license: str | None


class _NotJSON(Exception):
    """Holds the value that cannot be written."""


def save(model: "Backbone", folder: Path) -> None:
    """See `Backbone.save_pretrained`."""
    if "_config" not in vars(model):
        raise ValueError("this model was pickled without its arguments; build a new one and load its state dict")
    config = cast(Config, vars(model)["_config"])
    weights = {key.replace("_orig_mod.", ""): weight for key, weight in model.state_dict().items()}
    _check_loadable(type(model), config, weights)
    arguments, omitted, parameters = {}, {}, inspect.signature(type(model)).parameters
    for name, value in config.items():
        try:
            arguments[name] = _encode(value)
        except _NotJSON as error:
            if name not in parameters or value is not parameters[name].default:
                omitted[name] = name_of(error.args[0])
    if not (model.preprocessing is None or type(model.preprocessing) is Preprocessing):
        raise TypeError(f"only a `Preprocessing` can be saved as `preprocessing`, got {describe(model.preprocessing)}")
    record: folders.Record = {
        "model": type(model).__name__,
        "arguments": arguments,
        "omitted": omitted,
        "preprocessing": _encode(model.preprocessing),
        "class_names": _check_class_names(model.class_names, config.get("out_channels")),
        "license": model.license,
    }
    folders.write(folder, record, weights)


def interpret(record: folders.Record, folder: Path) -> Saved:
    """Decode the config of `folder`."""
    with reading(folder / folders.CONFIG):
        arguments = {name: _decode(value) for name, value in cast(Arguments, record["arguments"]).items()}
        return Saved(
            str(record["model"]),
            arguments,
            dict(cast(Mapping[str, str], record["omitted"])),
            cast(Preprocessing | None, _decode(record["preprocessing"])),
            _check_class_names(record["class_names"], arguments.get("out_channels")),
            None if record["license"] is None else str(record["license"]),
        )


def _check_loadable(kind: type["Backbone"], config: Config, weights: Mapping[str, torch.Tensor]) -> None:
    if any(isinstance(value, Omitted) for value in config.values()):
        return
    with torch.device("cpu"), torch.random.fork_rng([]):
        wanted = kind(**config).state_dict()
    try:
        check_fit(weights, wanted, str)
    except ValueError as error:
        raise ValueError(
            f"the model was changed after it was built, so it could not be loaded again: {error}. Merge any adapters "
            "first, or save its `state_dict()`"
        ) from None


def _check_class_names(names: object, out_channels: object) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"`class_names` must be a list of strings, got {names!r}")
    if out_channels not in (None, len(names)):
        raise ValueError(f"`class_names` must name each of the {out_channels} outputs, got {len(names)} names")
    return tuple(names)


def _encode(value: object) -> object:
    """A tuple becomes an array, and every other container an object that names its `type`."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if type(value) is tuple:
        return [_encode(each) for each in value]
    if type(value) is list:
        return {"type": "list", "value": _encode(tuple(value))}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"type": "dict", "value": {key: _encode(each) for key, each in value.items()}}
    if dataclasses.is_dataclass(value) and type(value) in _DATACLASSES.values():
        fields = {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, "value": fields}
    raise _NotJSON(value)


def _decode(value: object) -> object:
    if isinstance(value, list):
        return tuple(_decode(each) for each in value)
    if not isinstance(value, dict):
        return value
    if value["type"] == "list":
        return [_decode(each) for each in value["value"]]
    fields = {key: _decode(each) for key, each in value["value"].items()}
    return fields if value["type"] == "dict" else _DATACLASSES[value["type"]](**fields)
