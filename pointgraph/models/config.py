"""The arguments that a backbone was built with."""

import copy
import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps

from torch import nn


@dataclass(frozen=True)
class Omitted:
    """Stands for an argument that a file could not hold."""

    name: str


class Config(dict[str, object]):
    """A constructor's arguments. A `lambda` among them does not keep the model from being pickled."""

    def __reduce__(self) -> tuple[object, ...]:
        return Config, ({name: _picklable(value) for name, value in self.items()},)

    def __deepcopy__(self, memo: dict[int, object]) -> "Config":
        return Config({name: copy.deepcopy(value, memo) for name, value in self.items()})


def name_of(value: object) -> str:
    """What to call an argument that cannot be stored."""
    return value.name if isinstance(value, Omitted) else getattr(value, "__name__", type(value).__name__)


def recording(init: Callable[..., None]) -> Callable[..., None]:
    """`init`, which first sets `config`, unless a subclass's constructor has."""
    signature = inspect.signature(init)

    @wraps(init)
    def record(self: nn.Module, /, *arguments: object, **keywords: object) -> None:
        if "_config" not in vars(self):
            try:
                bound = signature.bind(self, *arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{type(self).__name__}() {error}") from None
            vars(self)["_config"] = config = _by_name(bound, type(self), init)
            vars(self)["config"] = config  # A subclass may put this name to its own use.
        init(self, *arguments, **keywords)

    return record


def _by_name(bound: inspect.BoundArguments, kind: type, init: Callable[..., None]) -> Config:
    bound.apply_defaults()
    config = Config()
    for name, value in list(bound.arguments.items())[1:]:
        match bound.signature.parameters[name].kind:
            case inspect.Parameter.VAR_KEYWORD:
                config |= value
            case inspect.Parameter.VAR_POSITIONAL:
                config |= zip(_inherited_names(kind, init), value, strict=False)
            case _:
                config[name] = value
    return Config({name: _snapshot(value) for name, value in config.items()})


def _inherited_names(kind: type, init: Callable[..., None]) -> list[str]:
    """What `*args` stand for, in a constructor that passes them on to its parent's."""
    for parent in kind.__mro__:
        parameters = list(inspect.signature(vars(parent).get("__init__", init)).parameters.values())[1:]
        if not any(each.kind == each.VAR_POSITIONAL for each in parameters):
            return [each.name for each in parameters]
    return []


def _snapshot(value: object) -> object:
    """The caller may change its lists and dicts later."""
    return copy.copy(value) if isinstance(value, (list, dict)) else value


def _picklable(value: object) -> object:
    if isinstance(value, nn.Module) or not (callable(value) or isinstance(value, Mapping)):
        return value
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return Omitted(name_of(value))
    return value
