"""The dimensions that follow the standard ones in each point, and the records that describe them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from laspy.vlrs.known import ExtraBytesStruct
from numpy.typing import NDArray

EXTRA_BYTES = b"LASF_Spec", 4
DESCRIPTOR_SIZE, LONGEST_NAME = 192, 32
UNDESCRIBED = "ExtraBytes"
"""laspy's name for bytes that no record describes."""
_UNTYPED, _FLOAT32 = 0, 9
_LONGEST_UNTYPED = 7  # The length shares a byte with the options, and laspy takes 8 and 16 for a scale and an offset.
_RANGE_OFFSETS = {ExtraBytesStruct.MIN_BIT_MASK: 64, ExtraBytesStruct.MAX_BIT_MASK: 88}

Points = NDArray[np.uint8]
"""`(N, point size)` point records."""


class Dimension(NamedTuple):
    """An extra dimension, whose bytes lie at `offset` in each point."""

    descriptor: bytes
    offset: int

    @property
    def _parsed(self) -> ExtraBytesStruct:
        return ExtraBytesStruct.from_buffer_copy(self.descriptor)

    @property
    def name(self) -> str:
        return self._parsed.name.decode(errors="replace")

    @property
    def dtype(self) -> np.dtype:
        return self._parsed.dtype()

    @property
    def end(self) -> int:
        return self.offset + self.dtype.itemsize

    def stored(self, points: Points) -> NDArray:
        """A view of the values as the file holds them."""
        values = points[:, self.offset : self.end].view(self.dtype.base)
        return values if self.dtype.shape else values[:, 0]

    def read(self, points: Points) -> NDArray:
        """The values with their scale and offset applied, and NaN for the no-data value."""
        parsed, stored = self._parsed, self.stored(points)
        if parsed.data_type == _UNTYPED:
            return stored
        values = stored
        if parsed.scale or parsed.offset:
            values = stored * np.array(parsed.scale or 1.0) + np.array(parsed.offset or 0.0)
        no_data = self._no_data()
        return values if no_data is None else np.where(stored == no_data, np.nan, values)

    def write(self, points: Points, rows: NDArray[np.int64], values: NDArray[np.float32]) -> None:
        """The inverse of `read`, for some rows of a float dimension."""
        parsed, no_data = self._parsed, self._no_data()
        if parsed.scale or parsed.offset:
            values = (values - np.array(parsed.offset or 0.0)) / np.array(parsed.scale or 1.0)
        self.stored(points)[rows] = values if no_data is None else np.where(np.isnan(values), no_data, values)

    def extremes(self, points: Points) -> list[float]:
        """The least and the greatest of the stored values of a float dimension, if any point has one."""
        values = self.stored(points)[~np.isnan(self.read(points))]
        return [float(values.min()), float(values.max())] if len(values) else []

    def with_range(self, low: float, high: float) -> "Dimension":
        """A float dimension, with those ends of its range replaced that it states."""
        descriptor = bytearray(self.descriptor)
        for (bit, offset), value in zip(_RANGE_OFFSETS.items(), (low, high), strict=True):
            if self._parsed.options & bit:
                descriptor[offset : offset + 8] = np.array(value, "<f8").tobytes()
        return Dimension(bytes(descriptor), self.offset)

    def _no_data(self) -> NDArray | None:
        with np.errstate(over="ignore"):  # Some writers give a float32 dimension the largest float64.
            return self._parsed.no_data


def read_dimensions(bodies: Sequence[bytes], start: int, end: int) -> list[Dimension]:
    """The dimensions between these offsets of a point. Each record goes on where the one before it stopped.

    A record that does not fit was left behind by a program that dropped or described those bytes again.
    """
    dimensions: list[Dimension] = []
    for body in bodies:
        described, offset = [], dimensions[-1].end if dimensions else start
        for place in range(0, len(body) - DESCRIPTOR_SIZE + 1, DESCRIPTOR_SIZE):
            described.append(Dimension(body[place : place + DESCRIPTOR_SIZE], offset))
            offset = described[-1].end
        if offset <= end:
            dimensions += described
        elif start < end and not dimensions:
            raise ValueError(f"its extra dimensions take {offset - start} bytes, and its points have {end - start}")
    return dimensions


def untyped(name: str, start: int, end: int) -> Dimension:
    return Dimension(bytes(ExtraBytesStruct(name.encode(), (_UNTYPED, end - start))), start)


def with_floats(dimensions: Sequence[Dimension], start: int, end: int, names: Sequence[str]) -> list[Dimension]:
    """`dimensions`, then descriptors for the rest of the bytes from `start` to `end`, then new float32 dimensions."""
    result = list(dimensions)
    for offset in range(dimensions[-1].end if dimensions else start, end, _LONGEST_UNTYPED):
        result.append(untyped(f"{UNDESCRIBED}_{offset}", offset, min(offset + _LONGEST_UNTYPED, end)))
    for name in names:
        descriptor = ExtraBytesStruct(name.encode(), _FLOAT32)
        result.append(Dimension(bytes(descriptor), end).with_range(0.0, 0.0))
        end = result[-1].end
    return result
