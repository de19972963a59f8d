"""Telling quickly whether a module, or anything in it, has changed since the last call."""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter, is_, itemgetter
from types import NoneType
from typing import Generic, TypeGuard, TypeVar

from torch import Tensor, nn

Value = TypeVar("Value")
_hooks = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_get: Callable[..., object] = dict.get
_forward, _form = attrgetter("forward"), attrgetter("dtype", "shape")


class Snapshot(Generic[Value]):
    """A `value` that was worked out from the settings, hooks and children of `module`, and from its `parameters`.

    The module may hold it as an attribute: it makes no reference cycle, and is pickled and copied as `None`.
    `is_current` runs in every call, so each of its loops is one of Python's built-in ones.
    """

    def __init__(self, module: nn.Module, parameters: Iterable[Tensor], value: Value) -> None:
        self.value, self._owner_id, self._parameters = value, id(module), [*parameters]
        own, *self._children = module.modules()
        self._own_keys = [key for key in vars(own) if key[0] != "_"] + ["_modules"]
        self._own_values = [*map(vars(own).get, self._own_keys)]

        self._attributes = [vars(child) for child in self._children]
        self._containers = [own._modules, *[child._modules for child in self._children if child._modules]]
        tables: list[Mapping[str, object]] = [
            *self._containers,
            own._parameters,
            *[child._parameters for child in self._children],
        ]
        entries = [(table, key) for table in tables for key in table]
        for held in self._attributes:
            keys = [key for key in held if key[0] != "_"] + ["forward", "_compiled_call_impl"]
            entries += [(held, key) for key in keys + [key for key in ("_modules", "_parameters") if held[key]]]
        self._dicts, self._keys = [held for held, _ in entries], [key for _, key in entries]
        self._values = [*map(_get, self._dicts, self._keys)]
        self._lists = [value for value in self._values if _is_list_of_floats(value)]
        self._classes = [*{type(child) for child in self._children}]
        self._state = self._read_state()

    def _read_state(self) -> list[object]:
        return [
            *map(any, map(_hooks, self._attributes)),
            *map(len, self._containers),
            *map(type, self._children),
            *map(_forward, self._classes),
            *map(_form, self._parameters),
            *map(Tensor.data_ptr, self._parameters),
            *map(Tensor.is_contiguous, self._parameters),
            *map(tuple, self._lists),
        ]

    def is_current(self, module: nn.Module) -> bool:
        """Whether `module` is the same one, and would give the same value now. A replica is another module."""
        return (
            id(module) == self._owner_id
            and all(map(is_, map(module.__dict__.get, self._own_keys), self._own_values))
            and all(map(is_, map(_get, self._dicts, self._keys), self._values))
            and self._read_state() == self._state
        )

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return NoneType, ()


def _is_list_of_floats(value: object) -> TypeGuard[list[float]]:
    """PyG's `MLP` holds its dropout rates so, and a schedule may change them in place."""
    return type(value) is list and all(isinstance(each, (int, float)) for each in value)
