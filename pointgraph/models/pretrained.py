"""Finding and loading a model by its name, its folder or its repository."""

import difflib
import inspect
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from pointgraph.models import folders, saving
from pointgraph.models.released import Pretrained, list_pretrained
from pointgraph.models.weights import Arguments, build_with_weights, logger
from pointgraph.runtime.checks import describe

if TYPE_CHECKING:
    from pointgraph.models.backbone import Backbone

Model = TypeVar("Model", bound="Backbone")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load(kind: type[Model], source: str | os.PathLike[str], changes: Arguments) -> Model:
    """See `Backbone.from_pretrained`."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"`source` must be a name, a folder or a repository, got {describe(source)}")
    if isinstance(source, str) and source in (released := list_pretrained()):
        if Path(source, folders.CONFIG).exists():
            raise ValueError(f"{source!r} is both a released model and a folder: pass './{source}', or rename that")
        return _load_released(kind, source, released[source], changes)
    return _load_folder(kind, _find_folder(source), changes)


def _load_released(kind: type[Model], name: str, entry: Pretrained, changes: Arguments) -> Model:
    load_checkpoint = getattr(_find_class(kind, entry.model, name), "from_checkpoint")  # noqa: B009
    _show_license(name, entry.license)
    head = {} if entry.head_file is None else {"head": _download(entry.repository, entry.head_file)}
    model = load_checkpoint(_download(entry.repository, entry.file), **{**head, **entry.arguments, **changes})
    return _describe(cast(Model, model), entry)


def _load_folder(kind: type[Model], folder: Path, changes: Arguments) -> Model:
    saved = saving.interpret(record := folders.read_record(folder), folder)
    kind = _find_class(kind, saved.model, folder)
    if missing := [f"`{name}` ({value})" for name, value in saved.omitted.items() if name not in changes]:
        raise ValueError(f"{folder} could not store {', '.join(missing)}: pass the same to `from_pretrained`")
    _show_license(folder, saved.license)
    weights = folders.read_weights(folder)
    dtypes = {weight.dtype for weight in weights.values() if weight.is_floating_point()}
    widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
    model = build_with_weights(kind, saved.arguments, changes, weights, dtype=widest)
    folders.check_weights(folder, record)
    return _describe(model, saved)


def _describe(model: Model, source: Pretrained | saving.Saved) -> Model:
    """Give `model` what is known of its weights. Class names go with the head that they were for."""
    model.preprocessing, model.license, names = source.preprocessing, source.license, source.class_names
    if names is not None and vars(model)["_config"].get("out_channels", len(names)) == len(names):
        model.class_names = names
    return model


def _show_license(source: str | Path, license: str | None) -> None:
    if license is not None and "-NC" in license.upper():
        logger.warning("pointgraph: the weights of %s are under %s: non-commercial use only", source, license)


def _find_class(kind: type[Model], name: str, source: str | Path) -> type[Model]:
    """`kind`, if it is or extends the class called `name`. The abstract base stands for any of our own."""
    if inspect.isabstract(kind):
        candidates = [each for each in kind.__subclasses__() if each.__module__.startswith("pointgraph.")]
    else:
        candidates = [kind]
    for candidate in candidates:
        if name in [parent.__name__ for parent in candidate.__mro__]:
            return candidate
    raise TypeError(f"{source} holds a {name}: load it with `{name}.from_pretrained`")


def _find_folder(source: str | os.PathLike[str]) -> Path:
    if (path := Path(source)).is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file: pass a saved model's folder, or use `from_checkpoint`")
    if isinstance(source, str) and _REPOSITORY.fullmatch(source):
        try:
            snapshot = _download(source, folders.CONFIG).parent
        except OSError as error:
            raise FileNotFoundError(f"there is no folder {source}, and {error}") from error
        folders.read_record(snapshot)  # Refuse another library's model before its weights are fetched.
        return _download(source, folders.WEIGHTS, revision=snapshot.name).parent
    if isinstance(source, str) and path.name == source:
        nearest = difflib.get_close_matches(source.lower(), list_pretrained(), n=3, cutoff=0)
        raise ValueError(f"{source!r} is no folder, nor in `list_pretrained()`, whose nearest names are {nearest}")
    raise FileNotFoundError(f"there is no folder {path}")


def _download(repository: str, file: str, revision: str | None = None) -> Path:
    """The file's place in the Hugging Face cache."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision, library_name="pointgraph"))
    except OSError as error:
        cause = error.__cause__ or error  # No network and a refusal both surface as a miss in the cache.
        raise OSError(
            f"{file} of {repository} is not cached and could not be downloaded from the Hugging Face Hub; check the "
            f"name and the network connection ({type(cause).__name__}: {cause})"
        ) from error
