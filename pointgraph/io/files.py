"""Opening files, so that a bad one is named and none is left half written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import laspy
from laspy.point.record import ScaleAwarePointRecord

FilePath = str | os.PathLike[str]
LAZRS = laspy.LazBackend.LazrsParallel, laspy.LazBackend.Lazrs
_POINTS_PER_CHUNK = 1_000_000
_POINTWISE = b"\x01\x00"  # The compressor of LASzip 1, of whose files lazrs reads only some.


class ScanError(ValueError):
    """A file cannot be read or copied. The message names the file and the cause."""


@contextmanager
def _reading(path: FilePath, is_pointwise: bool = False) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Damage surfaces as any error, down to a panic of the Rust decompressor.
        if is_pointwise or "not supported" in str(error):
            raise ScanError(f"{path} uses an old or unknown compressor; decompress it with LASzip ({error})") from error
        raise ScanError(f"{path} is truncated, damaged or not a LAS file ({type(error).__name__}: {error})") from error


def open_scan(path: FilePath) -> laspy.LasReader:
    """A reader whose header has been read."""
    if Path(path).stat().st_size == 0:
        raise ScanError(f"{path} is empty")
    with _reading(path):
        return laspy.open(path, laz_backend=LAZRS)


def chunks(reader: laspy.LasReader, path: FilePath) -> Iterator[ScaleAwarePointRecord]:
    """All of a file's points, a piece at a time."""
    promised = reader.header.point_count
    is_pointwise = any(record.record_data[:2] == _POINTWISE for record in reader.header.vlrs.get("LasZipVlr"))
    for start in range(0, promised, _POINTS_PER_CHUNK):
        with _reading(path, is_pointwise):
            points = reader.read_points(_POINTS_PER_CHUNK)
        if len(points) < min(_POINTS_PER_CHUNK, promised - start):
            raise ScanError(f"{path} is truncated: it holds {start + len(points):,} of its {promised:,} points")
        yield points


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """A temporary file that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.part")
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
