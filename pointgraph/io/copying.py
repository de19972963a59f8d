"""A copy of a LAS or LAZ file that differs from it only where it must."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import lazrs
import numpy as np
from numpy.typing import NDArray

from pointgraph.io import compression, records
from pointgraph.io.errors import ScanError
from pointgraph.io.extra_bytes import DESCRIPTOR_SIZE, EXTRA_BYTES, Points, with_floats
from pointgraph.io.files import Scan
from pointgraph.io.records import Record

_COPC = b"copc"  # Its records point at compressed bytes that are about to move.
_BLOCK_SIZE = 2**20


class Labels(NamedTuple):
    """New values for the points at some sorted `rows`."""

    rows: NDArray[np.int64]
    codes: NDArray[np.uint8]
    extra: Mapping[str, NDArray[np.float32]]


class Copy:
    """The layout of a copy of `scan` that has float dimensions of these names."""

    def __init__(self, scan: Scan, names: Sequence[str], compress: bool) -> None:
        self.scan, self.dimensions = scan, list(scan.extra_dimensions)
        known = {dimension.name for dimension in self.dimensions}
        if new := [name for name in names if name not in known]:
            self.dimensions = with_floats(self.dimensions, scan.standard.size, scan.point_size, new)
        self.point_size = self.dimensions[-1].end if new else scan.point_size
        self.rewrites_descriptors = bool(names)
        self.dropped = [record for record in scan.evlrs if not self._keeps(record.key)]
        self.laszip = None
        if compress:
            self.laszip = compression.settings_for(scan.standard.id, self.point_size - scan.standard.size, scan.laszip)

    def fits(self) -> bool:
        """Whether the format's 16-bit lengths can hold the points and their descriptors."""
        descriptors_size = DESCRIPTOR_SIZE * len(self.dimensions) if self.rewrites_descriptors else 0
        return max(self.point_size, descriptors_size) <= records.LONGEST_BODY

    def write(self, file: io.BufferedRandom, labels: Labels) -> None:
        """The head is written last, as it says where the tail is and what range the new values have."""
        file.seek(self._points_start())
        if self.laszip is None:
            file.writelines(points.data for points in self._labelled_points(labels))
        else:
            compressor = lazrs.ParLasZipCompressor(file.raw, lazrs.LazVlr(self.laszip))
            for points in self._labelled_points(labels):
                compressor.compress_many(points.ravel())
            compressor.done()
        tail_start = file.tell() if self.laszip is None else file.seek(0, io.SEEK_END)
        file.writelines(self._tail())
        file.seek(0)
        file.write(self._head(tail_start))

    def _keeps(self, key: records.Key) -> bool:
        return key[0] != _COPC and not (key == EXTRA_BYTES and self.rewrites_descriptors)

    def _labelled_points(self, labels: Labels) -> Iterator[Points]:
        """The copy's points. After the last, the descriptors of the dimensions that changed state their new ranges."""
        changed = [place for place, dimension in enumerate(self.dimensions) if dimension.name in labels.extra]
        extremes: dict[int, list[float]] = {place: [] for place in changed}
        start = 0
        for points in self.scan.chunks(self.point_size):
            if self.point_size > self.scan.point_size:
                points = np.pad(points, ((0, 0), (0, self.point_size - self.scan.point_size)))
            part = slice(*labels.rows.searchsorted([start, start + len(points)]))
            rows, standard = labels.rows[part] - start, self.scan.standard_view(points)
            codes = np.array(standard["classification"])
            codes[rows] = labels.codes[part]
            standard["classification"] = codes
            for place in changed:
                dimension = self.dimensions[place]
                dimension.write(points, rows, labels.extra[dimension.name][part])
                extremes[place] += dimension.extremes(points)
            yield points
            start += len(points)
        for place, values in extremes.items():
            if values:
                self.dimensions[place] = self.dimensions[place].with_range(min(values), max(values))

    def _vlrs(self, laszip: bytes | None) -> list[Record]:
        vlrs = [record for record in self.scan.vlrs if record.key[0] != _COPC]
        if self.rewrites_descriptors:  # They all go in one record, as most readers look no further than the first.
            body = b"".join(dimension.descriptor for dimension in self.dimensions)
            vlrs = _with_one(vlrs, records.empty_record(EXTRA_BYTES, b"Extra bytes"), body)
        if laszip is not None:
            return _with_one(vlrs, records.empty_record(compression.LASZIP, b"http://laszip.org"), laszip)
        return [record for record in vlrs if record.key != compression.LASZIP or self.scan.laszip is None]

    def _points_start(self) -> int:
        vlrs_size = sum(len(record.header) + len(record.body) for record in self._vlrs(self.laszip))
        return len(self.scan.raw_header) + vlrs_size + len(self.scan.padding)

    def _head(self, tail_start: int) -> bytes:
        """Everything before the points."""
        scan, header = self.scan, bytearray(self.scan.raw_header)

        def move(field: records.Field, content: bytearray) -> None:
            """Make an offset into the source's tail one into the copy's."""
            offset = field.read(content)
            if scan.tail_start <= offset <= scan.size:
                dropped = sum(record.end - record.start for record in self.dropped if record.end <= offset)
                field.write(content, offset - scan.tail_start + tail_start - dropped)

        laszip = None
        if self.laszip is not None:
            move(compression.APPENDED_RECORDS_START, settings := bytearray(self.laszip))
            laszip = bytes(settings)
        vlrs = self._vlrs(laszip)
        records.POINTS_START.write(header, self._points_start())
        records.VLR_COUNT.write(header, len(vlrs))
        records.POINT_SIZE.write(header, self.point_size)
        if (laszip is None) != (scan.laszip is None):
            records.POINT_FORMAT.write(header, scan.standard.id | (compression.COMPRESSED_BIT if laszip else 0))
        if scan.header.start_of_waveform_data_packet_record:
            move(records.WAVEFORMS_START, header)
        if scan.header.start_of_first_evlr:
            move(records.EVLRS_START, header)
        if self.dropped:
            records.EVLR_COUNT.write(header, len(scan.evlrs) - len(self.dropped))
            if len(self.dropped) == len(scan.evlrs):
                records.EVLRS_START.write(header, 0)
        return b"".join([header, *(record.header + record.body for record in vlrs), scan.padding])

    def _tail(self) -> Iterator[bytes]:
        """Everything after the points, a block at a time."""
        starts = [self.scan.tail_start, *(record.end for record in self.dropped)]
        ends = [*(record.start for record in self.dropped), self.scan.size]
        for start, end in zip(starts, ends, strict=True):
            self.scan.file.seek(start)
            for offset in range(start, end, _BLOCK_SIZE):
                size = min(_BLOCK_SIZE, end - offset)
                if len(block := self.scan.file.read(size)) < size:
                    raise ScanError(f"{self.scan.path} was truncated while it was read")
                yield block


def _with_one(vlrs: list[Record], blank: Record, body: bytes) -> list[Record]:
    """`vlrs` with just one record of `blank`'s kind, which holds `body`. It is the first that was there, if any was."""
    place = next((place for place, record in enumerate(vlrs) if record.key == blank.key), len(vlrs))
    record = vlrs[place] if place < len(vlrs) else blank
    return [*vlrs[:place], record.with_body(body), *(each for each in vlrs[place:] if each.key != blank.key)]
