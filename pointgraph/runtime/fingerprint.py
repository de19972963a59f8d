"""Telling whether two objects have the same class and settings, in any process."""

import hashlib
import io
import pickle
import re
from functools import cached_property
from types import CodeType, FunctionType

from torch import Tensor


class _Describer(pickle.Pickler):
    """Describes what pickle would refuse, such as lambdas and local classes, or would write with its address."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, type):
            return value.__qualname__
        if isinstance(value, Tensor):
            return value.tolist()
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, FunctionType):
            return value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]
        return None


def fingerprint(value: object) -> str:
    """A hash of the class and the attributes of `value`. One that cannot be described equals only itself."""
    describer = _Describer(description := io.BytesIO())
    describer.fast = True  # Otherwise the bytes would depend on which of its strings are one object.
    try:
        describer.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, RecursionError):
        return f"{id(value):x}"
    return hashlib.sha1(description.getvalue()).hexdigest()[:16]


class Keyed:
    """Settings that are compared by their `_key`, since an inherited `==` can miss one."""

    @cached_property
    def _key(self) -> str:
        """A name, then a hash of the settings: what a prepared pattern is kept under."""
        return re.sub(r"\W+|0x[0-9a-f]+", "_", repr(self)).strip("_") + "@" + fingerprint(self)

    def __setattr__(self, name: str, value: object) -> None:
        vars(self).pop("_key", None)
        super().__setattr__(name, value)
