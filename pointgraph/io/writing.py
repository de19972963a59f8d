"""Labels back into a copy of a LAS or LAZ file."""

import filecmp
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import lazrs
import numpy as np
import torch
from laspy.point.dims import OLD_LASPY_NAMES
from torch import Tensor

from pointgraph.io.copying import Copy, Labels
from pointgraph.io.errors import FilePath, ScanError
from pointgraph.io.extra_bytes import DESCRIPTOR_SIZE, LONGEST_NAME
from pointgraph.io.files import Scan, atomically, open_scan
from pointgraph.io.records import LONGEST_BODY
from pointgraph.runtime.checks import describe

_WAVEFORM_SUFFIXES = ".wdp", ".wdz", ".WDP", ".WDZ"


def check_writable(source: FilePath, output: FilePath, codes: Iterable[int] = (), extra: Iterable[str] = ()) -> None:
    """Raise now what `write_labels` would raise after the work, given these class codes and extra dimensions.

    Raises:
        ScanError: `output` is the input or cannot be made, or the copy would lose something.
    """
    with open_scan(source) as scan:
        _checked_copy(scan, Path(output), codes, list(dict.fromkeys(extra)))


def write_labels(
    source: FilePath, output: FilePath, codes: Tensor, rows: Tensor, extra: Mapping[str, Tensor] | None = None
) -> None:
    """Write a copy of `source` in which some points have new classes. It appears whole or not at all.

    Every other byte of the header, the records and the points is kept, but for lengths and offsets that change. A COPC
    file loses its index. A file of waveforms beside `source` is copied under the name of `output`.

    Args:
        source: The file that was read.
        output: The copy. It is compressed if its name ends in `.laz`.
        codes: `(N,)` ASPRS classes.
        rows: `(N,)` the points' places in the file, in any order: `data.row` from `read_las`.
        extra: `(N,)` values to store as float32 extra dimensions. In a new one, the other points get zero.

    Raises:
        ScanError: As in `check_writable`.
    """
    extra, output = extra or {}, Path(output)
    _check_columns(codes, rows, extra)
    rows, order = rows.long().sort()
    places = rows.numpy(force=True)
    columns = {name: values.float()[order].numpy(force=True) for name, values in extra.items()}
    labels = Labels(places, codes.byte()[order].numpy(force=True), columns)
    with open_scan(source) as scan:
        copy = _checked_copy(scan, output, codes.unique().tolist(), list(extra))
        if len(places) and (places[0] < 0 or places[-1] >= scan.count or not np.diff(places).all()):
            raise ValueError(f"`rows` must be distinct places among the {scan.count:,} points of {source}")
        with atomically(output) as file:
            try:
                copy.write(file, labels)
            except lazrs.LazrsError as error:  # The compressor hides the system's error.
                raise OSError(f"is the disk full? ({error})") from error
            _copy_waveform_files(scan, output)  # They appear before the file that needs them.


def _copy_waveform_files(scan: Scan, output: Path) -> None:
    for original, beside_output in _waveform_files(scan, output):
        if not beside_output.exists():
            with original.open("rb") as waveforms, atomically(beside_output) as file:
                shutil.copyfileobj(waveforms, file)


def _check_columns(codes: Tensor, rows: Tensor, extra: Mapping[str, Tensor]) -> None:
    for name, values in ("rows", rows), ("codes", codes):
        if not isinstance(values, Tensor) or values.is_floating_point() or values.dtype == torch.bool:
            raise TypeError(f"`{name}` must be a tensor of integers, got {describe(values)}")
    for name, values in [("rows", rows), ("codes", codes), *extra.items()]:
        if not isinstance(values, Tensor) or values.shape != (rows.numel(),):
            raise ValueError(f"`{name}` must have shape ({rows.numel()},), one for each row, got {describe(values)}")


def _checked_copy(scan: Scan, output: Path, codes: Iterable[int], names: Sequence[str]) -> Copy:
    _check_output(scan, output)
    if scan.has_cut_records:
        raise ScanError(f"{scan.path} is truncated: the records after its points are cut short")
    highest = scan.standard.dimension_by_name("classification").max
    if wrong := [code for code in codes if not 0 <= code <= highest]:
        raise ScanError(
            f"{scan.path} has point format {scan.standard.id}, whose classes go from 0 to {highest}, not {wrong[0]}"
        )
    for name in names:
        _check_name(scan, name)
    compress = output.suffix.lower() == ".laz"
    if scan.standard.has_waveform_packet:
        _check_waveforms(scan, output, compress)
    copy = Copy(scan, names, compress)
    if not copy.fits():
        raise ScanError(
            f"{scan.path} has no room for {len(names)} more dimensions: a LAS file describes at most "
            f"{LONGEST_BODY // DESCRIPTOR_SIZE}, in points of at most {LONGEST_BODY:,} bytes"
        )
    return copy


def _check_output(scan: Scan, output: Path) -> None:
    if output.exists() and output.samefile(scan.path):
        raise ScanError(f"{output} is the input, which is never overwritten; choose another name")
    if output.suffix.lower() not in (".las", ".laz") or output.is_dir():
        raise ScanError(f"{output} must be a file that ends in .las or .laz")
    folder = next(parent for parent in output.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise ScanError(f"{output} cannot be made: {folder} is not a folder that you may write to")


def _check_name(scan: Scan, name: str) -> None:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= LONGEST_NAME:
        raise ScanError(f"{scan.path} cannot take the dimension {name!r}: a name is text of 1 to {LONGEST_NAME} bytes")
    # laspy would answer to any of these names with the standard dimension.
    standard = {"x", "y", "z", *scan.standard.dimension_names, *scan.standard.dtype().names, *OLD_LASPY_NAMES}
    dtypes = [dimension.dtype for dimension in scan.extra_dimensions if dimension.name == name]
    if name in standard or any(dtype != np.float32 for dtype in dtypes):
        raise ScanError(f"{scan.path} already has a dimension '{name}' of another kind; choose another name")
    if len(dtypes) > 1:
        raise ScanError(f"{scan.path} has {len(dtypes)} dimensions named '{name}'; choose another name")


def _check_waveforms(scan: Scan, output: Path, compress: bool) -> None:
    start = scan.header.start_of_waveform_data_packet_record
    if scan.header.global_encoding.waveform_data_packets_internal and not scan.tail_start <= start < scan.size:
        raise ScanError(f"{scan.path} says that it holds waveforms, but they are not where its header puts them")
    for original, beside_output in _waveform_files(scan, output):
        if beside_output.exists() and not _are_equal(original, beside_output):
            raise ScanError(f"{output} needs {original} as {beside_output}, which holds other data; move that away")
    if compress and "scanner_channel" in scan.standard.dimension_names:
        channels = {each for points in scan.chunks() for each in np.unique(scan.standard_view(points).scanner_channel)}
        if len(channels) > 1:
            raise ScanError(
                f"{scan.path} has waveforms from several scanner channels, whose links lazrs corrupts as it "
                f"compresses them; write {output.with_suffix('.las')} instead"
            )


def _are_equal(first: Path, second: Path) -> bool:
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def _waveform_files(scan: Scan, output: Path) -> list[tuple[Path, Path]]:
    """Each file of waveforms that goes by the scan's name, and the name that the copy needs it under."""
    suffixes = _WAVEFORM_SUFFIXES if scan.standard.has_waveform_packet else ()
    pairs = [(Path(scan.path).with_suffix(suffix), output.with_suffix(suffix)) for suffix in suffixes]
    return [(original, copy) for original, copy in pairs if original.is_file()]
