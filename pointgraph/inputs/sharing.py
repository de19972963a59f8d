"""What the layers of a stack or model prepare once: their clouds, their pattern and their position features.

The `Prepared` object belongs to the thread and not to the arguments. So a subclass, a wrapper or a hook passes it on
just by passing its tensors on, and a layer that is given other tensors prepares its own.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from pointgraph.kernels.memory import unexpanded
from pointgraph.runtime.fingerprint import Keyed
from pointgraph.runtime.modes import is_traced

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class _Entry(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[object, ...]
    result: object
    states: list[int | Tensor | None]
    """What shows whether each argument has changed in place. It is empty until the user's own code runs."""


class Prepared:
    """The results of `shared` for the layers that are called through it."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.runs_user_code = False
        self.autograd_state: object = None

    def call(self, function: Callable[..., Result], is_users: bool, *arguments: object, **keywords: object) -> Result:
        """Call a layer, or a function that calls layers, with this as the thread's prepared object.

        One that `is_users` may change tensors in place or checkpoint itself, so from then on the entries are watched.
        """
        if is_users and not is_traced():
            self.autograd_state = _autograd_state()
            for entry in self.entries:
                entry.states[:] = entry.states or map(_state, entry.arguments)
        self.runs_user_code = self.runs_user_code or is_users
        outer, _thread.prepared = _thread.prepared, self
        try:
            return function(*arguments, **keywords)
        finally:
            _thread.prepared = outer


class _Thread(threading.local):
    def __init__(self) -> None:
        self.prepared: Prepared | None = None  # Not a class attribute, whose first assignment would recompile.


_thread = _Thread()


def current() -> Prepared:
    """The prepared object of the stack or model that is running, or else a new one."""
    return _thread.prepared or Prepared()


def shared(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """`function(*arguments)`, which a stack or model works out once for the same tensors and equal settings.

    A tensor that autograd has recorded is not kept, because a checkpoint has to record it again.
    """
    prepared = _thread.prepared
    # A tracer cannot tell whether a tensor has changed, and a checkpoint repeats its layer without the stack.
    if prepared is None or (prepared.runs_user_code and (is_traced() or prepared.autograd_state != _autograd_state())):
        return function(*arguments)
    for entry in reversed(prepared.entries):
        if entry.function is function and _are_same(entry.arguments, arguments):
            if not entry.states or all(map(_is_unchanged, arguments, entry.states)):
                return entry.result
            break
    result = function(*arguments)
    first = result[0] if isinstance(result, tuple) else result
    if not (isinstance(first, Tensor) and first.requires_grad):
        states = [*map(_state, arguments)] if prepared.runs_user_code else []
        prepared.entries.append(_Entry(function, arguments, result, states))
    return result


def _are_same(known: tuple[object, ...], given: tuple[object, ...]) -> bool:
    for first, second in zip(known, given, strict=True):
        if isinstance(first, Tensor) or isinstance(second, Tensor):
            if first is not second:
                return False
        elif isinstance(first, Keyed) and isinstance(second, Keyed):
            if first._key != second._key:
                return False
        elif first != second:
            return False
    return True


def _autograd_state() -> object:
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)


def _state(value: object) -> int | Tensor | None:
    """A copy of a tensor; or its version, where there is one and a comparison would be a host sync."""
    if not isinstance(value, Tensor) or value.is_meta:
        return None
    return unexpanded(value.detach()).clone() if value.is_cpu or value.is_inference() else value._version


def _is_unchanged(value: object, state: int | Tensor | None) -> bool:
    if not isinstance(value, Tensor) or state is None:
        return True
    return state.equal(unexpanded(value.detach())) if isinstance(state, Tensor) else state == value._version
