"""The error that every refusal of a file raises."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

FilePath = str | os.PathLike[str]


class ScanError(ValueError):
    """A file cannot be read or copied. The message names the file and the cause."""


@contextmanager
def naming_damage(path: FilePath, is_pointwise: bool = False) -> Iterator[None]:
    """Turn what laspy and lazrs raise on a bad file into a `ScanError`."""
    try:
        yield
    except (ScanError, OSError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Damage surfaces as any error, down to a panic of the Rust decompressor.
        if is_pointwise or "not supported" in str(error):
            raise ScanError(f"{path} uses an old or unknown compressor; decompress it with LASzip ({error})") from error
        raise ScanError(f"{path} is truncated, damaged or not a LAS file ({type(error).__name__}: {error})") from error
