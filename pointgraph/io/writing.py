"""Labels back into a copy of a LAS or LAZ file."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import laspy
import lazrs
import numpy as np
import torch
from laspy.header import Version
from laspy.point.dims import preferred_file_version_for_point_format
from laspy.vlrs.vlrlist import VLRList
from numpy.typing import NDArray
from torch import Tensor

from pointgraph.io.files import LAZRS, FilePath, ScanError, atomically, chunks, open_scan
from pointgraph.runtime.checks import describe

_EVLR_HEADER, _EVLR_LENGTH_AT = 60, 20


def check_writable(source: FilePath, output: FilePath, codes: Iterable[int] = (), extra: Iterable[str] = ()) -> None:
    """Raise now what `write_labels` would raise after the work, given these class codes and extra dimensions.

    Raises:
        ScanError: `output` is the input or cannot be made, or the copy would lose something.
    """
    output = Path(output)
    if output.exists() and output.samefile(source):
        raise ScanError(f"{output} is the input, which is never overwritten; choose another name")
    if output.suffix.lower() not in (".las", ".laz") or output.is_dir():
        raise ScanError(f"{output} must be a file that ends in .las or .laz")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ScanError(f"{output} cannot be made: {folder} is not a folder that you may write to")
    with open_scan(source) as reader:
        header, layout = reader.header, reader.header.point_format
    is_inside = header.global_encoding.waveform_data_packets_internal or header.start_of_waveform_data_packet_record
    if layout.has_waveform_packet and is_inside:
        raise ScanError(f"{source} holds waveforms, which a copy would lose; move them to a .wdp file first")
    if _end_of_records(source, header) > Path(source).stat().st_size:
        raise ScanError(f"{source} is truncated: the records after its points are cut short")
    highest = layout.dimension_by_name("classification").max
    if wrong := [code for code in codes if not 0 <= code <= highest]:
        raise ScanError(f"{source} has point format {layout.id}, whose classes go from 0 to {highest}, not {wrong[0]}")
    for name in set(extra) & set(layout.dimension_names):
        if layout.dimension_by_name(name).is_standard or layout.dimension_by_name(name).dtype != np.float32:
            raise ScanError(f"{source} already has a dimension '{name}' of another kind")


def write_labels(
    source: FilePath, output: FilePath, codes: Tensor, rows: Tensor, extra: Mapping[str, Tensor] | None = None
) -> None:
    """Write a copy of `source` in which some points have new classes. It appears whole or not at all.

    All other points, fields and records are kept. LAS 1.0 becomes 1.1, and a COPC file loses its index.

    Args:
        source: The file that was read.
        output: The copy. It is compressed if its name ends in `.laz`.
        codes: `(N,)` ASPRS classes.
        rows: `(N,)` the points' places in the file, in any order: `data.row` from `read_las`.
        extra: `(N,)` values to store as float32 extra dimensions. In a new one, the other points get zero.

    Raises:
        ScanError: As in `check_writable`.
    """
    extra = extra or {}
    _check_columns(codes, rows, extra)
    check_writable(source, output, codes.unique().tolist(), extra)
    rows, order = rows.sort()
    places = rows.numpy(force=True)
    columns = {name: values.float()[order].numpy(force=True) for name, values in extra.items()}
    columns["classification"] = codes.byte()[order].numpy(force=True)
    with open_scan(source) as reader:
        count = reader.header.point_count
        if len(places) and (places[0] < 0 or places[-1] >= count or not np.diff(places).all()):
            raise ValueError(f"`rows` must be distinct places among the {count:,} points of {source}")
        try:
            _copy(reader, source, Path(output), places, columns)
        except lazrs.LazrsError as error:  # The compressor hides the system's error.
            raise OSError(f"{output} was not written; is the disk full? ({error})") from error


def _check_columns(codes: Tensor, rows: Tensor, extra: Mapping[str, Tensor]) -> None:
    for name, values in ("rows", rows), ("codes", codes):
        if not isinstance(values, Tensor) or values.is_floating_point() or values.dtype == torch.bool:
            raise TypeError(f"`{name}` must be a tensor of integers, got {describe(values)}")
    for name, values in {"rows": rows, "codes": codes, **extra}.items():
        if values.shape != (rows.numel(),):
            raise ValueError(f"`{name}` must have shape ({rows.numel()},), one for each row, got {describe(values)}")


def _end_of_records(source: FilePath, header: laspy.LasHeader) -> int:
    """Where the extended records should end. laspy reads a cut one without a word."""
    end = header.start_of_first_evlr if header.number_of_evlrs else 0
    with open(source, "rb") as file:
        for _ in range(header.number_of_evlrs):
            file.seek(end + _EVLR_LENGTH_AT)
            end += _EVLR_HEADER + int.from_bytes(file.read(8), "little")
    return end


def _header_of_copy(original: laspy.LasHeader, names: Iterable[str]) -> laspy.LasHeader:
    header, layout = copy.deepcopy(original), original.point_format
    least = "1.1" if layout.id < 2 else preferred_file_version_for_point_format(layout.id)
    header.version = max(header.version, Version.from_str(least))  # laspy cannot write 1.0, which 1.1 extends.
    header.vlrs[:] = _without_index(header.vlrs)
    if new := [name for name in names if name not in layout.dimension_names]:
        header.add_extra_dims([laspy.ExtraBytesParams(name, np.float32) for name in new])
    return header


def _without_index(records: VLRList) -> VLRList:
    """A COPC index points at bytes that are about to move."""
    return VLRList(record for record in records if record.user_id != "copc")


def _copy(
    reader: laspy.LasReader,
    source: FilePath,
    output: Path,
    places: NDArray[np.int64],
    columns: Mapping[str, NDArray[np.generic]],
) -> None:
    header, start = _header_of_copy(reader.header, columns), 0
    compress = output.suffix.lower() == ".laz"
    with (
        atomically(output) as file,
        # "ignore" lets the bytes of text that is not ASCII through as they are.
        laspy.LasWriter(file, header, compress, LAZRS, closefd=False, encoding_errors="ignore") as writer,
    ):
        for original in chunks(reader, source):
            points = laspy.ScaleAwarePointRecord.zeros(len(original), header=header)
            points.array[list(original.array.dtype.names)] = original.array
            part = slice(*places.searchsorted([start, start + len(points)]))
            for name, values in columns.items():
                column = np.array(points[name])
                column[places[part] - start] = values[part]
                points[name] = column
            writer.write_points(points)
            start += len(points)
        if header.evlrs:
            writer.write_evlrs(VLRList(map(_in_ascii, _without_index(header.evlrs))))


def _in_ascii(record: laspy.VLR) -> laspy.VLR:
    """laspy refuses to write any other description of an extended record."""
    if isinstance(record.description, str):
        return record
    description = record.description.decode("ascii", "ignore")
    return laspy.VLR(record.user_id, record.record_id, description, record.record_data_bytes())
