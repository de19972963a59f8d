"""The header and the records of a LAS file, as the bytes that they are. laspy changes both as it rewrites them."""

import struct
from typing import BinaryIO, NamedTuple


class Field(NamedTuple):
    """A number at a fixed offset, with its `struct` format."""

    offset: int
    format: str

    def read(self, content: bytes | bytearray) -> int:
        return struct.unpack_from(self.format, content, self.offset)[0]

    def write(self, content: bytearray, value: int) -> None:
        struct.pack_into(self.format, content, self.offset, value)


HEADER_SIZE, POINTS_START, VLR_COUNT = Field(94, "<H"), Field(96, "<I"), Field(100, "<I")
POINT_FORMAT, POINT_SIZE, LEGACY_POINT_COUNT = Field(104, "<B"), Field(105, "<H"), Field(107, "<I")
WAVEFORMS_START, EVLRS_START, EVLR_COUNT = Field(227, "<Q"), Field(235, "<Q"), Field(243, "<I")
SHORTEST_HEADER = 227
LONGEST_BODY = 2**16 - 1

Key = tuple[bytes, int]
"""A record's user id and record id."""
_RECORD_ID, _VLR_LENGTH, _EVLR_LENGTH = Field(18, "<H"), Field(20, "<H"), Field(20, "<Q")
_VLR_HEADER_SIZE, _EVLR_HEADER_SIZE = 54, 60


def _key(header: bytes) -> Key:
    return header[2:18].partition(b"\0")[0], _RECORD_ID.read(header)


class Record(NamedTuple):
    """A variable length record (VLR)."""

    header: bytes
    body: bytes

    @property
    def key(self) -> Key:
        return _key(self.header)

    def with_body(self, body: bytes) -> "Record":
        header = bytearray(self.header)
        _VLR_LENGTH.write(header, len(body))
        return Record(bytes(header), body)


def empty_record(key: Key, description: bytes) -> Record:
    return Record(struct.pack("<2x16sH2x32s", *key, description), b"")


def split_records(content: bytes, count: int) -> tuple[list[Record], bytes]:
    """The VLRs in the bytes between the header and the points, and the rest. Some files overstate a count or length."""
    records: list[Record] = []
    start = 0
    while len(records) < count and start + _VLR_HEADER_SIZE <= len(content):
        header, start = content[start : start + _VLR_HEADER_SIZE], start + _VLR_HEADER_SIZE
        body = content[start : start + _VLR_LENGTH.read(header)]
        records.append(Record(header, body).with_body(body))
        start += len(body)
    return records, content[start:]


class ExtendedRecord(NamedTuple):
    """Where an extended record (EVLR) lies. It stays on disk, as it may hold gigabytes of waveforms."""

    key: Key
    start: int
    end: int

    def read_body(self, file: BinaryIO) -> bytes:
        file.seek(self.start + _EVLR_HEADER_SIZE)
        return file.read(self.end - file.tell())


def find_extended_records(file: BinaryIO, start: int, count: int, file_size: int) -> list[ExtendedRecord]:
    """Those of the `count` EVLRs that the file holds whole."""
    records: list[ExtendedRecord] = []
    while len(records) < count and start + _EVLR_HEADER_SIZE <= file_size:
        file.seek(start)
        header = file.read(_EVLR_HEADER_SIZE)
        end = start + _EVLR_HEADER_SIZE + _EVLR_LENGTH.read(header)
        if end > file_size:
            break
        records.append(ExtendedRecord(_key(header), start, end))
        start = end
    return records
