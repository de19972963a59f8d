"""LAZ, through lazrs.

lazrs replaces an exception from a file's methods with its own. So it is given unbuffered files, whose methods, unlike
those of buffered ones, do not run signal handlers: Ctrl-C then arrives after the call, as a `KeyboardInterrupt`.
"""

import io
from typing import NamedTuple

import lazrs

from pointgraph.io.records import Field

LASZIP = b"laszip encoded", 22204
COMPRESSED_BIT = 0x80
APPENDED_RECORDS_START = Field(24, "<q")
"""In the LASzip record: where `lasindex -append` put its index, or -1."""
_COMPRESSOR, _FIRST_ITEM, _ITEM_SIZE = Field(0, "<H"), 34, 6
_POINTWISE, _LAYERED = 1, 3
_WAVE_PACKET_ITEM = 9
_LARGEST_CHUNK = 1_000_000  # The parallel coders hold whole chunks in memory.
_TABLE_OFFSET_SIZE = 8


def is_pointwise(settings: bytes) -> bool:
    """Whether the LASzip record is that of LASzip 1, of whose files lazrs reads only some."""
    return _COMPRESSOR.read(settings) == _POINTWISE


class Chunks(NamedTuple):
    """What the chunk table tells about the compressed points."""

    fewest_points: int
    most_points: int
    end: int
    """The offset behind the table."""


def read_chunks(file: io.RawIOBase, start: int, settings: bytes) -> Chunks | None:
    """`None` if the file has no usable table, as when its writer was stopped."""
    vlr = lazrs.LazVlr(settings)
    if is_pointwise(settings):
        return None
    file.seek(start)
    try:
        table = lazrs.read_chunk_table(file, vlr)
    except lazrs.LazrsError:
        return None
    encoded = io.BytesIO()  # Nothing states the table's length.
    lazrs.write_chunk_table(encoded, table, vlr)
    table_start = start + _TABLE_OFFSET_SIZE + sum(size for _, size in table)
    end = table_start + len(encoded.getvalue())
    filled = [(count, size) for count, size in table if size >= vlr.item_size()]
    total = sum(count for count, _ in filled)
    if not filled or vlr.uses_variable_size_chunks():
        return Chunks(total, total, end)
    before_last = total - vlr.chunk_size()  # Where chunks have one size, the table leaves the last one's count open.
    if _COMPRESSOR.read(settings) != _LAYERED:
        return Chunks(before_last + 1, total, end)
    file.seek(start + _TABLE_OFFSET_SIZE + sum(size for _, size in filled[:-1]) + vlr.item_size())
    total = before_last + int.from_bytes(file.read(4), "little")  # A layered chunk states it after its first point.
    return Chunks(total, total, end)


def decompressor(
    file: io.RawIOBase, start: int, settings: bytes, has_table: bool
) -> lazrs.ParLasZipDecompressor | lazrs.LasZipDecompressor:
    vlr = lazrs.LazVlr(settings)
    file.seek(start)
    if has_table and (vlr.uses_variable_size_chunks() or vlr.chunk_size() <= _LARGEST_CHUNK):
        return lazrs.ParLasZipDecompressor(file, settings)
    return lazrs.LasZipDecompressor(file, settings)


def settings_for(point_format: int, extra_size: int, original: bytes | None) -> bytes:
    """The body of a copy's LASzip record: the original's, as far as it suits the copy's points."""
    settings = bytearray(lazrs.LazVlr.new_for_compression(point_format, extra_size).record_data())
    for item in range(_FIRST_ITEM, len(settings), _ITEM_SIZE):
        if Field(item, "<H").read(settings) == _WAVE_PACKET_ITEM:
            Field(item + 4, "<H").write(settings, 1)  # lazrs calls this version 2, which LASzip refuses to read.
    if original and not is_pointwise(original) and lazrs.LazVlr(original).chunk_size() <= _LARGEST_CHUNK:
        items_start = _FIRST_ITEM - 2  # Their number comes first.
        settings[_COMPRESSOR.offset + 2 : items_start] = original[_COMPRESSOR.offset + 2 : items_start]
    return bytes(settings)
