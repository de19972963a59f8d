"""A copy differs from its source only where it must. Files are built and taken apart here, from the specification."""

import signal
import struct
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

laspy, io = pytest.importorskip("laspy"), pytest.importorskip("pointgraph.io")
COUNT = 40
UNTYPED, UINT8, INT16, UINT32, FLOAT32, FLOAT64 = 0, 1, 4, 5, 9, 10
HAS_NO_DATA, HAS_RANGE, HAS_SCALE = 1, 6, 8
POINT_SIZES = [20, 28, 26, 34, 57, 63, 30, 36, 38, 59, 67]
HEADER_SIZES = [227, 227, 227, 235, 375]
SCORES = torch.linspace(0.25, 0.75, COUNT, device="cpu")


def record(user, number, body, length="H"):
    return struct.pack(f"<H16sH{length}32s", 0xAABB, user, number, len(body), b"Relev\xe9\0junk") + body


def descriptor(name, kind, options=0, no_data=0, low=0.0, high=0.0, scale=0.0):
    layout = "<2xBB32s4x" + ("d" if kind >= FLOAT32 else "q") + "16xd16xd16xd40x32s"
    return struct.pack(layout, kind, options, name, no_data, low, high, scale, b"\xe9t\xe9")


def extra_bytes(*descriptors):
    return record(b"LASF_Spec", 4, b"".join(descriptors))


def build(path, point_format=6, minor=4, columns=(), vlrs=(), evlrs=(), count=COUNT, trailing=b""):
    """A LAS file whose bytes are random wherever they may be. No point is withheld, and all are of one channel."""
    random, size = np.random.default_rng(0), HEADER_SIZES[minor] + 5
    points = random.integers(256, size=(count, POINT_SIZES[point_format]), dtype=np.uint8)
    points[:, 15] &= 0x7F if point_format < 6 else 0xCB
    points = np.hstack([points, *(np.ascontiguousarray(each).view(np.uint8).reshape(count, -1) for each in columns)])
    header, before = bytearray(random.bytes(size)), b"".join(vlrs) + b"\xdd\xcc"
    struct.pack_into("<4s2xH16xBB", header, 0, b"LASF", 0, 1, minor)
    struct.pack_into("<HHHIIB", header, 90, 0, 0, size, size + len(before), len(vlrs), point_format)
    struct.pack_into("<HI20x6d", header, 105, points.shape[1], count, 0.01, 0.01, 0.01, 0, 0, 0)
    if minor >= 3:
        struct.pack_into("<Q", header, 227, 0)
    if minor >= 4:
        struct.pack_into("<QIQ", header, 235, (size + len(before) + points.size) * bool(evlrs), len(evlrs), count)
    path.write_bytes(header + before + points.tobytes() + b"".join(evlrs) + trailing)
    return path


def split(content, start, count, length):
    records = []
    for _ in range(count):
        end = start + 52 + struct.calcsize(length) + struct.unpack_from("<" + length, content, start + 20)[0]
        records.append(content[start:end])
        start = end
    return records, start


def parts(path):
    content = path.read_bytes()
    size, points_start, count = struct.unpack_from("<HII", content, 94)
    vlrs, end = split(content, size, count, "H")
    evlrs = split(content, *struct.unpack_from("<QI", content, 235), "Q")[0] if content[25] >= 4 else []
    return SimpleNamespace(header=content[:size], vlrs=vlrs, padding=content[end:points_start], evlrs=evlrs)


def point_bytes(path):
    with laspy.open(path) as reader:
        return reader.read_points(-1).array.view(np.uint8).reshape(reader.header.point_count, -1)


def descriptors(path):
    bodies = [each[54:] for each in parts(path).vlrs if each[2:20] == b"LASF_Spec".ljust(16, b"\0") + b"\4\0"]
    return [body[start : start + 192] for body in bodies for start in range(0, len(body), 192)]


def relabel(source, name="out.las", extra=None):
    rows = io.read_las(source, metres_per_unit=1).row
    io.write_labels(source, source.with_name(name), rows % 31, rows, extra)
    return source.with_name(name)


def labelled(source):
    """The bytes that `relabel` should make of a LAS file without withheld points."""
    content = bytearray(source.read_bytes())
    start, point_format, size, count = struct.unpack_from("<I4xBHI", content, 96)
    count = struct.unpack_from("<Q", content, 247)[0] if content[25] >= 4 else count
    points, codes = np.frombuffer(content, np.uint8, count * size, start).reshape(count, size), np.arange(count) % 31
    if point_format < 6:
        points[:, 15] = points[:, 15] & 0xE0 | codes
    else:
        points[:, 16] = codes
    return bytes(content)


ODD_RECORDS = [
    record(b"Leica\0\xff\xfe", 7, b"\0\1\2"),
    record(b"\xe9", 1, b""),
    record(b"LASF_Spec", 0, b"\2ground".ljust(32, b"\0")),
    record(b"LASF_Projection", 2112, b'LOCAL_CS["\xcele"]\0\0\0'),
    record(b"LASF_Projection", 34735, struct.pack("<12H", 1, 1, 0, 1, 1024, 0, 1, 1, 0, 0, 0, 0)),
    extra_bytes(descriptor(b"height", FLOAT64, HAS_RANGE | HAS_NO_DATA, -999, 1, 9)),
    extra_bytes(descriptor(b"kind", UINT8), descriptor(b"kind", UINT8)),
]


@pytest.mark.parametrize("count", [0, COUNT])
@pytest.mark.parametrize(
    ("point_format", "minor"), [(1, 0), (3, 0), (0, 1), (2, 2), (4, 3), (5, 3), (1, 4), *((n, 4) for n in range(6, 11))]
)
def test_only_the_classes_change_also_by_way_of_laz(tmp_path, monkeypatch, point_format, minor, count):
    monkeypatch.setattr(io.files, "_POINTS_PER_CHUNK", 16)
    evlrs = [record(b"mine\0\xff", 2, b"after", "Q"), record(b"mine", 3, b"", "Q")] if minor == 4 else []
    columns = [np.linspace(1, 9, count), np.ones((count, 5), np.uint8)] if count else []
    source = build(tmp_path / "in.las", point_format, minor, columns, ODD_RECORDS, evlrs, count, trailing=b"end")
    assert relabel(source).read_bytes() == labelled(source)
    compressed = relabel(source, "out.laz")
    assert parts(compressed).vlrs[:-1] == ODD_RECORDS and parts(compressed).evlrs == evlrs
    assert relabel(compressed, "again.laz").read_bytes() == compressed.read_bytes()
    assert relabel(compressed, "back.las").read_bytes() == labelled(source)


@pytest.mark.parametrize("point_format", range(11))
def test_laszip_reads_what_is_compressed(tmp_path, point_format):
    pytest.importorskip("laszip")
    scan = laspy.create(point_format=point_format, file_version="1.4")
    scan.x = scan.y = scan.z = np.arange(COUNT)
    scan.write(tmp_path / "in.las")
    copy = laspy.read(relabel(tmp_path / "in.las", "out.laz", {"score": SCORES}), laz_backend=laspy.LazBackend.Laszip)
    assert np.array_equal(copy.xyz, scan.xyz) and np.array_equal(copy.score, SCORES)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize("adds", [False, True])
def test_real_files(scans, tmp_path, suffix, adds):
    def lasting(records):
        changing = (b"laszip", b"copc", b"LASF_Spec".ljust(16, b"\0") + b"\4\0")
        return [each for each in records if not each[2:].startswith(changing if adds else changing[:2])]

    sources = [*scans.glob("formats/*"), *scans.glob("rural/*")]
    assert sources
    for source in sources:
        output, rows = tmp_path / f"out.{suffix}", io.read_las(source, metres_per_unit=1).row
        io.write_labels(source, output, rows % 31, rows, {"score": rows / 4} if adds else None)
        before, after = parts(source), parts(output)
        assert lasting(before.vlrs) == lasting(after.vlrs) and lasting(before.evlrs) == lasting(after.evlrs)
        assert before.padding == after.padding and descriptors(output)[: -1 if adds else None] == descriptors(source)
        changed = {place for place, byte in enumerate(after.header) if byte != before.header[place]}
        assert changed <= {*range(96, 107), *range(227, 247)}
        copy, original = laspy.read(output), point_bytes(source)
        assert np.array_equal(np.array(copy.classification)[rows.numpy()], rows % 31)
        assert not adds or np.array_equal(copy.score[rows.numpy()], rows / 4)
        copy.classification = laspy.read(source).classification
        assert np.array_equal(
            copy.points.array.view(np.uint8).reshape(len(original), -1)[:, : original.shape[1]], original
        )


def plain(*arguments, **options):
    """A descriptor whose description laspy can decode."""
    return descriptor(*arguments, **options)[:160] + bytes(32)


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
@pytest.mark.parametrize("undescribed", [0, 1, 2, 8, 16, 300])
def test_a_new_dimension_keeps_the_others_and_can_be_read_back(tmp_path, name, undescribed):
    old = [plain(b"tree", FLOAT64, HAS_NO_DATA | HAS_RANGE, -999, 1, 9), plain(b"kind", UINT8), plain(b"id", UINT32)]
    columns = [np.linspace(1, 9, COUNT), np.full((COUNT, 5 + undescribed), 7, np.uint8)]
    evlrs = [record(b"LASF_Spec", 4, old[2], "Q"), record(b"mine", 2, b"after", "Q")]
    source = build(tmp_path / "in.las", columns=columns, vlrs=[extra_bytes(old[0]), extra_bytes(old[1])], evlrs=evlrs)
    output = relabel(source, name, {"score": SCORES})
    assert descriptors(output)[:3] == old and parts(output).evlrs == evlrs[1:]
    assert struct.unpack_from("<d16xd", descriptors(output)[-1], 64) == (0.25, 0.75)
    assert np.array_equal(point_bytes(output)[:, :-4], point_bytes(relabel(source, "plain.las")))
    assert np.array_equal(laspy.read(output).score, SCORES) and io.read_las(output, ["score"]).score.equal(SCORES)


def test_an_overstated_number_or_length_of_records_does_not_hide_a_new_one(tmp_path):
    content = bytearray(build(source := tmp_path / "in.las", vlrs=[record(b"mine", 1, b"body")]).read_bytes())
    content[100], content[380 + 20] = 3, 99
    source.write_bytes(content)
    assert np.array_equal(laspy.read(relabel(source, "out.laz", {"score": SCORES})).score, SCORES)


def test_descriptors_of_bytes_that_are_gone_do_not_hide_a_new_dimension(tmp_path):
    source = build(tmp_path / "in.las", vlrs=[extra_bytes(plain(b"gone", FLOAT64))])
    assert relabel(source).read_bytes() == labelled(source)
    assert np.array_equal(laspy.read(relabel(source, extra={"score": SCORES})).score, SCORES)


def test_new_values_of_a_dimension_follow_its_descriptor_and_update_its_range(tmp_path):
    old = plain(b"score", FLOAT32, HAS_NO_DATA | HAS_RANGE | HAS_SCALE, -1, 5, 5, scale=0.5)
    source = build(tmp_path / "in.las", columns=[np.full(COUNT, 5, np.float32)], vlrs=[extra_bytes(old)])
    rows, output = torch.arange(2), tmp_path / "out.las"
    io.write_labels(source, output, rows, rows, {"score": torch.tensor([torch.nan, 8])})
    assert laspy.read(output).points.array["score"][:3].tolist() == [-1, 16, 5]
    assert descriptors(output) == [plain(b"score", FLOAT32, old[3], -1, 5, 16, scale=0.5)]


@pytest.mark.parametrize(
    ("kind", "dtype", "no_data", "scale"),
    [(FLOAT64, "f8", -999, 0), (FLOAT32, "f4", -999.9, 0), (UINT32, "u4", 2**32 - 1, 0), (INT16, "i2", -9, 0.5)],
)
def test_a_no_data_value_is_read_as_nan(tmp_path, kind, dtype, no_data, scale):
    is_missing = np.arange(COUNT) % 4 == 0
    described = descriptor(b"tree", kind, HAS_NO_DATA | HAS_SCALE * bool(scale), no_data, scale=scale)
    column = np.where(is_missing, no_data, 7).astype(dtype)
    tree = io.read_las(build(tmp_path / "in.las", columns=[column], vlrs=[extra_bytes(described)]), ["tree"]).tree
    assert np.array_equal(tree.cpu(), np.where(is_missing, np.nan, 7 * (scale or 1)), equal_nan=True)


def test_dimensions_are_told_apart_by_their_bytes(tmp_path):
    names = [b"twice", b"twice", b"pt_src_id", b"intensity"]
    vlrs = [extra_bytes(descriptor(name, UINT8)) for name in names]
    source = build(tmp_path / "in.las", columns=[np.tile(np.arange(6, dtype=np.uint8), (COUNT, 1))], vlrs=vlrs)
    data = io.read_las(source, ["pt_src_id", "intensity", "ExtraBytes"])
    assert data.pt_src_id.eq(2).all() and data.intensity.max() > 255 and data.ExtraBytes[0].tolist() == [4, 5]
    with pytest.raises(io.ScanError, match=r"in\.las has 2 dimensions named 'twice'"):
        io.read_las(source, ["twice"])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([f"f{place}" for place in range(342)], "at most 341"),
        *(([name], "1 to 32 bytes") for name in ["p" * 33, "é" * 17, "", "a\0b"]),
        *(([name], "another kind") for name in ["pt_src_id", "return_num", "x", "bit_fields", "classification"]),
    ],
)
def test_check_writable_foresees_the_names_that_cannot_be_written(tmp_path, names, cause):
    source = build(tmp_path / "in.las")
    with pytest.raises(io.ScanError, match=cause):
        io.check_writable(source, tmp_path / "out.las", extra=names)
    with pytest.raises(io.ScanError, match=cause):
        relabel(source, extra=dict.fromkeys(names, SCORES))
    assert list(tmp_path.iterdir()) == [source]


def test_the_most_dimensions_and_the_longest_names_are_written(tmp_path):
    names = [f"{place:032}" for place in range(341)]
    output = relabel(build(tmp_path / "in.las"), "o" * 250 + ".las", dict.fromkeys(names, SCORES))
    assert np.array_equal(laspy.read(output)[names[-1]], SCORES)


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
@pytest.mark.parametrize("minor", [3, 4])
def test_waveforms_inside_the_file_move_with_their_offset(tmp_path, name, minor):
    waveforms = record(b"LASF_Spec", 65535, bytes(range(200)), "Q")
    source = build(tmp_path / "in.las", 4, minor, evlrs=[waveforms])
    content = bytearray(source.read_bytes())
    content[6] = 2
    struct.pack_into("<Q", content, 227, len(content) - len(waveforms))
    source.write_bytes(content)
    copy = relabel(source, name, {"score": SCORES}).read_bytes()
    assert copy[struct.unpack_from("<Q", copy, 227)[0] :] == waveforms


def test_waveforms_beside_the_file_are_copied_and_replace_no_others(tmp_path):
    source = build(tmp_path / "in.las", 4, 3)
    (tmp_path / "in.wdp").write_bytes(b"waves")
    (tmp_path / "taken.wdp").write_bytes(b"other")
    for name in "out.las", "out.las", "in.laz":
        assert relabel(source, name).with_suffix(".wdp").read_bytes() == b"waves"
    with pytest.raises(io.ScanError, match=r"taken\.wdp, which holds other data"):
        io.check_writable(source, tmp_path / "taken.las")


def test_waveform_links_that_lazrs_would_corrupt_are_not_compressed(tmp_path):
    content = bytearray(build(source := tmp_path / "in.las", 9).read_bytes())
    content[-POINT_SIZES[9] + 15] |= 0x10  # The last point's channel.
    source.write_bytes(content)
    with pytest.raises(io.ScanError, match=r"several scanner channels.*out\.las"):
        io.check_writable(source, tmp_path / "out.laz")
    assert relabel(source).read_bytes() == labelled(source)


def test_memory_does_not_grow_with_the_points_or_the_records(tmp_path, monkeypatch):
    monkeypatch.setattr(io.files, "_POINTS_PER_CHUNK", 10_000)
    source = build(tmp_path / "in.las", count=500_000, evlrs=[record(b"mine", 1, bytes(15_000_000), "Q")])
    tracemalloc.start()
    try:
        io.write_labels(source, tmp_path / "out.las", torch.tensor([2]), torch.tensor([0]))
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_is_a_keyboard_interrupt_and_leaves_no_part_of_a_file(tmp_path):
    source = relabel(build(tmp_path / "in.las", count=20_000), "in.laz")
    start = time.perf_counter()
    whole = relabel(source, "out.laz").read_bytes()
    duration, interrupts = time.perf_counter() - start, 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for moment in range(1, 30):
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, duration * moment / 30)
                    relabel(source, "out.laz")
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert interrupts and (tmp_path / "out.laz").read_bytes() == whole and len(list(tmp_path.iterdir())) == 3
