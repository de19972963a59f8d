"""Opening files, so that a bad one is named and none is left half written."""

import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import laspy
import lazrs
import numpy as np

from pointgraph.io import compression, records
from pointgraph.io.errors import FilePath, ScanError, naming_damage
from pointgraph.io.extra_bytes import EXTRA_BYTES, Points, read_dimensions

_POINTS_PER_CHUNK, _BYTES_PER_CHUNK = 1_000_000, 2**26


class Scan:
    """An open LAS or LAZ file. In order, it holds `raw_header`, `vlrs`, `padding`, the points and the tail.

    The tail, from `tail_start` to `size`, is whatever follows the points: `evlrs`, waveforms or bytes of no stated use.
    """

    def __init__(self, path: FilePath, file: io.BufferedReader) -> None:
        self.path, self.file, self.size = path, file, os.fstat(file.fileno()).st_size
        self._read_head()
        self.count: int = self.header.point_count or records.LEGACY_POINT_COUNT.read(self.raw_header)
        self.point_size: int = self.header.point_format.size
        self.standard = laspy.PointFormat(self.header.point_format.id)
        self.evlrs = records.find_extended_records(
            file, self.header.start_of_first_evlr, self.header.number_of_evlrs, self.size
        )
        self.extra_dimensions = read_dimensions(self.bodies(EXTRA_BYTES), self.standard.size, self.point_size)
        self.laszip = self._laszip_settings() if self.header.are_points_compressed else None
        self._chunks: compression.Chunks | None = None
        self.tail_start = self._end_of_points() if self.laszip is None else self._end_of_compressed(self.laszip)

    def _read_head(self) -> None:
        start = self.file.read(records.SHORTEST_HEADER)
        if not start.startswith(b"LASF"):
            raise ValueError("it does not start with LASF")
        self.points_start = records.POINTS_START.read(start)
        if not len(start) <= records.HEADER_SIZE.read(start) <= self.points_start <= self.size:
            raise ValueError("its points do not start between its header and its end")
        self.raw_header = start + self.file.read(records.HEADER_SIZE.read(start) - len(start))
        between = self.file.read(self.points_start - len(self.raw_header))
        self.vlrs, self.padding = records.split_records(between, records.VLR_COUNT.read(start))
        alone = bytearray(self.raw_header)  # laspy misreads or refuses some records, so it is shown none.
        records.VLR_COUNT.write(alone, 0)
        records.POINTS_START.write(alone, len(alone))
        self.header = laspy.LasHeader.read_from(io.BytesIO(alone))

    def _laszip_settings(self) -> bytes:
        bodies = self.bodies(compression.LASZIP)
        if not bodies or lazrs.LazVlr(bodies[0]).item_size() != self.point_size:
            raise ValueError("it has no LASzip record that fits its points")
        return bodies[0]

    def _room_for_points(self) -> int:
        """The bytes up to the first thing that is said to follow the points."""
        ends = [self.size]
        if self.header.number_of_evlrs:
            ends.append(self.header.start_of_first_evlr)
        if self.standard.has_waveform_packet:
            ends.append(self.header.start_of_waveform_data_packet_record)
        return min(end for end in ends if end >= self.points_start) - self.points_start

    def _end_of_points(self) -> int:
        held, rest = divmod(self._room_for_points(), self.point_size)
        if held < self.count:
            raise self._missing_points(held)
        end = self.points_start + self.count * self.point_size
        self.file.seek(end)
        # Padding is zeros, and other trailing bytes seldom make whole points.
        if held > self.count and not (self.count and rest) and any(self.file.read(self.point_size)):
            raise self._uncounted_points()
        return end

    def _end_of_compressed(self, settings: bytes) -> int:
        room = self._room_for_points()
        with self._unbuffered() as file:
            self._chunks = compression.read_chunks(file, self.points_start, settings)
        if self._chunks is None:
            if not self.count and room > self.point_size:
                raise self._uncounted_points()
            return self.points_start + room
        if self._chunks.fewest_points > self.count:
            raise self._uncounted_points()
        if self._chunks.most_points < self.count:
            raise self._missing_points(self._chunks.most_points)
        return min(self._chunks.end, self.points_start + room)

    def _missing_points(self, held: int) -> ScanError:
        return ScanError(f"{self.path} is truncated: it holds at most {held:,} of its {self.count:,} points")

    def _uncounted_points(self) -> ScanError:
        return ScanError(f"{self.path} holds more points than the {self.count:,} in its header; repair the count")

    def _unbuffered(self) -> io.FileIO:
        """The file for lazrs, with a position of its own."""
        return io.FileIO(self.path)

    @property
    def has_cut_records(self) -> bool:
        """Whether some EVLRs that the header counts are not there, whole, behind the points."""
        is_misplaced = any(record.start < self.tail_start for record in self.evlrs)
        return is_misplaced or len(self.evlrs) < self.header.number_of_evlrs

    def bodies(self, key: records.Key) -> list[bytes]:
        """What the VLRs, and then the EVLRs, of one kind hold."""
        extended = [record.read_body(self.file) for record in self.evlrs if record.key == key]
        return [record.body for record in self.vlrs if record.key == key] + extended

    def chunks(self, widened_size: int = 0) -> Iterator[Points]:
        """All of the points, in pieces that stay small even if each point grows to `widened_size` bytes."""
        step = min(_POINTS_PER_CHUNK, _BYTES_PER_CHUNK // max(self.point_size, widened_size))
        if not self.count:
            return
        is_pointwise = self.laszip is not None and compression.is_pointwise(self.laszip)
        with self._unbuffered() as file:
            if self.laszip is not None:
                with naming_damage(self.path, is_pointwise):
                    reader = compression.decompressor(file, self.points_start, self.laszip, self._chunks is not None)
            for start in range(0, self.count, step):
                points = np.empty((min(step, self.count - start), self.point_size), np.uint8)
                if self.laszip is not None:
                    with naming_damage(self.path, is_pointwise):
                        reader.decompress_many(points.ravel())
                else:
                    self.file.seek(self.points_start + start * self.point_size)
                    if self.file.readinto(points.data) < points.size:
                        raise ScanError(f"{self.path} was truncated while it was read")
                yield points

    def standard_view(self, points: Points) -> laspy.ScaleAwarePointRecord:
        """The standard dimensions of `points` by laspy's names, in the same memory."""
        array = points[:, : self.standard.size].view(self.standard.dtype())[:, 0]
        return laspy.ScaleAwarePointRecord(array, self.standard, self.header.scales, self.header.offsets)


@contextmanager
def open_scan(path: FilePath) -> Iterator[Scan]:
    """The file, once its header agrees with what it holds."""
    with open(path, "rb") as file:
        if not file.peek(1):
            raise ScanError(f"{path} is empty")
        with naming_damage(path):
            scan = Scan(path, file)
        yield scan


@contextmanager
def atomically(path: Path) -> Iterator[io.BufferedRandom]:
    """A temporary file that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.part")
    try:
        with temporary.open("wb+") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{path} was not written: {error.strerror or error}") from error
    finally:
        temporary.unlink(missing_ok=True)
