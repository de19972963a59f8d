import struct

import numpy as np
import pytest
import torch

laspy, pyproj = pytest.importorskip("laspy"), pytest.importorskip("pyproj")
io = pytest.importorskip("pointgraph.io")
known = laspy.vlrs.known
FOOT, US_FOOT = 0.3048, 1200 / 3937


def make_scan(point_format=6, version="1.4", count=300):
    """Every bit of every point is random."""
    scan = laspy.create(point_format=point_format, file_version=version)
    scan.header.offsets, scan.header.scales = [770_000, 6_277_000, 0], [0.001] * 3
    scan.add_extra_dims([laspy.ExtraBytesParams("width", "u2", scales=[0.5], offsets=[1])])
    scan.points = laspy.ScaleAwarePointRecord.zeros(count, header=scan.header)
    raw = scan.points.array.view(np.uint8)
    raw[:] = np.random.default_rng(0).integers(256, size=raw.shape)
    return scan


def label_all(source, output, code=6):
    rows = io.read_las(source).row
    io.write_labels(source, output, torch.full_like(rows, code), rows)
    return laspy.read(output)


@pytest.fixture
def source(tmp_path):
    make_scan().write(tmp_path / "in.las")
    return tmp_path / "in.las"


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize(("point_format", "version"), [(0, "1.1"), (3, "1.2"), (4, "1.3"), (1, "1.4"), (8, "1.4")])
def test_labels_go_back_to_their_points_and_nothing_else_changes(point_format, version, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(io.files, "_POINTS_PER_CHUNK", 64)
    scan, source, output = make_scan(point_format, version), tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    scan.write(source)
    kept = np.array(scan.withheld) == 0
    data = io.read_las(source, ["intensity", "width", "return_number"])
    assert np.array_equal(data.pos.cpu(), scan.xyz[kept]) and data.row.tolist() == np.flatnonzero(kept).tolist()
    for name in "intensity", "width", "return_number":
        assert np.array_equal((data[name] + 0).cpu(), np.array(scan[name])[kept])

    rows = data.row.flip(0)
    io.write_labels(source, output, rows % 31, rows, {"confidence": rows / 512})
    copy, places = laspy.read(output), np.arange(300)
    assert np.array_equal(copy.classification, np.where(kept, places % 31, scan.classification))
    assert np.array_equal(copy.confidence, kept * places / 512) and copy.header.version == version
    copy.classification = scan.classification
    assert all(
        copy.points.array[key].tobytes() == scan.points.array[key].tobytes() for key in scan.points.array.dtype.names
    )


def geo_keys(keys):
    record = known.GeoKeyDirectoryVlr()
    record.geo_keys = [known.GeoKeyEntryStruct(key, 34736 * (key == 3077), 1, value) for key, value in keys.items()]
    record.geo_keys_header.number_of_keys = len(keys)
    return record


def with_system(path, wkt, keys):
    scan = make_scan()
    if wkt:
        text = pyproj.CRS(wkt).to_wkt("WKT1_GDAL") if wkt.startswith("EPSG") else wkt
        scan.header.vlrs.append(known.WktCoordinateSystemVlr(text))
    if keys:
        scan.header.vlrs.extend([geo_keys(keys), laspy.VLR("LASF_Projection", 34736, "", struct.pack("<d", 0.25))])
    scan.write(path)
    return scan.xyz[np.array(scan.withheld) == 0]


@pytest.mark.parametrize(
    ("wkt", "keys", "horizontal", "vertical"),
    [
        (None, None, 1, 1),
        ("EPSG:2992", None, FOOT, FOOT),
        ("EPSG:26910+6360", None, 1, US_FOOT),
        ("EPSG:2992+5703", {3076: 9001, 4099: 9002}, FOOT, 1),
        ("EPSG:26910", {4099: 9002}, 1, FOOT),
        ("EPSG:26910", {3076: 9002, 4099: 9002}, 1, 1),
        ("EPSG:26915+6358", None, 1, US_FOOT),
        ("EPSG:2992+5715", None, FOOT, 1),
        (None, {1024: 1, 3072: 2992}, FOOT, FOOT),
        (None, {1024: 1, 3072: 26910, 3076: 9001, 4099: 9002}, 1, FOOT),
        (None, {1024: 1, 3072: 26910, 3076: 9003, 4096: 5703}, US_FOOT, 1),
        (None, {1024: 1, 3072: 26910, 4096: 6360}, 1, US_FOOT),
        (None, {1024: 1, 3072: 2992, 4096: 5103}, FOOT, FOOT),
        (None, {1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}, FOOT, FOOT),
        (None, {1024: 1, 2048: 4269, 3072: 32767, 3076: 32767, 3077: 0}, 0.25, 0.25),
    ],
)
def test_units(wkt, keys, horizontal, vertical, tmp_path):
    xyz = with_system(tmp_path / "in.las", wkt, keys)
    for given, scale in (None, [horizontal, horizontal, vertical]), (2, 2), ((None, 3), [horizontal, horizontal, 3]):
        assert np.allclose(io.read_las(tmp_path / "in.las", metres_per_unit=given).pos.cpu(), xyz * scale, rtol=1e-12)


@pytest.mark.parametrize(
    ("wkt", "keys", "cause"),
    [
        ("EPSG:4326", None, "degrees"),
        ("EPSG:4978", None, "geocentric"),
        (None, {1024: 2, 2048: 4326}, "degrees"),
        (None, {2048: 4326}, "degrees"),
        (None, {1024: 1, 3076: 1234}, "unknown unit"),
        (None, {1024: 1, 3072: 26910, 4099: 1234}, "unknown unit"),
        (None, {1024: 1, 3072: 40000}, "unreadable"),
        ("PROJCS[", None, "unreadable"),
    ],
)
def test_unusable_units_are_refused_unless_given(wkt, keys, cause, tmp_path):
    xyz = with_system(tmp_path / "in.las", wkt, keys)
    with pytest.raises(io.ScanError, match=f"in.las.*{cause}.*`metres_per_unit`"):
        io.read_las(tmp_path / "in.las")
    assert np.array_equal(io.read_las(tmp_path / "in.las", metres_per_unit=1).pos.cpu(), xyz)


def wkt_record(text, encoding="utf-8", user="LASF_Projection"):
    return laspy.VLR(user, 2112, "", text.encode(encoding) + b"\0")


def wkt_of(code, flavour="WKT1_GDAL"):
    return pyproj.CRS(code).to_wkt(flavour)


def units_read(path, records, point_format=6, wkt_bit=False, given=None):
    """The horizontal and the vertical unit that `read_las` finds in a file with these records."""
    scan = laspy.create(point_format=point_format, file_version="1.4")
    scan.x = scan.y = scan.z = np.ones(1)
    scan.vlrs.extend(records)
    scan.header.global_encoding.wkt = wkt_bit
    scan.write(path / "in.las")
    return pytest.approx(io.read_las(path / "in.las", metres_per_unit=given).pos[0, 1:].tolist(), rel=1e-9)


def test_the_wkt_bit_says_which_record_holds(tmp_path):
    wkt, keys = wkt_record(wkt_of("EPSG:2992+8228")), geo_keys({1024: 1, 3072: 26910})
    assert units_read(tmp_path, [wkt, keys], 1, wkt_bit=True) == [FOOT, FOOT]
    assert units_read(tmp_path, [wkt, keys], 1, wkt_bit=False) == [1, 1]
    assert units_read(tmp_path, [wkt_record("PROJCS["), keys], 1, wkt_bit=False) == [1, 1]
    assert units_read(tmp_path, [keys], 1, wkt_bit=True) == [1, 1]
    for useless in [], [geo_keys({1024: 1, 3076: 1234})], [geo_keys({2048: 4269})]:
        assert units_read(tmp_path, [wkt, *useless], 1, wkt_bit=False) == [FOOT, FOOT]


@pytest.mark.parametrize("flavour", ["WKT1_GDAL", "WKT1_ESRI", "WKT2_2019"])
@pytest.mark.parametrize("layout", ["{start},{vertical}]", "{start}],{vertical}", "{start}]{vertical}"])
def test_a_vertical_system_inside_or_beside_the_projected_one(tmp_path, flavour, layout):
    text = layout.format(start=wkt_of(26915, flavour)[:-1], vertical=wkt_of(6360, flavour))
    assert units_read(tmp_path, [wkt_record(text)]) == [1, US_FOOT]


def test_a_vertical_unit_whose_name_and_size_disagree(tmp_path):
    vertical = ',VERTCS["NAVD88",VERT_DATUM["NAVD88",2005],UNIT["US survey foot",1.0],AXIS["Height",UP]]]'
    assert units_read(tmp_path, [wkt_record(wkt_of(2903)[:-1] + vertical)]) == [US_FOOT, US_FOOT]
    unclear = [wkt_record(wkt_of(26915)[:-1] + vertical)]
    with pytest.raises(io.ScanError, match=r"vertical.*`metres_per_unit`"):
        units_read(tmp_path, unclear)
    assert units_read(tmp_path, unclear, given=(None, 2)) == [1, 2]


def test_heights_without_a_unit_take_the_horizontal_one_that_was_given(tmp_path):
    assert units_read(tmp_path, [], given=(FOOT, None)) == [FOOT, FOOT]
    assert units_read(tmp_path, [wkt_record(wkt_of(26910))], given=(FOOT, None)) == [FOOT, FOOT]
    assert units_read(tmp_path, [wkt_record(wkt_of("EPSG:26910+5703"))], given=(FOOT, None)) == [FOOT, 1]


def test_a_record_that_laspy_does_not_parse_is_not_taken_for_metres(tmp_path):
    text = wkt_of(2263).replace("Long Island", "Long Île")
    for record in wkt_record(text, "latin-1"), wkt_record(text + "\0junk"), wkt_record(text, user="liblas"):
        assert units_read(tmp_path, [record]) == [US_FOOT, US_FOOT]
    for record in wkt_record(text, "utf-16"), laspy.VLR("LASF_Projection", 34735, "", b"\1\0\1"):
        with pytest.raises(io.ScanError, match=r"unreadable.*`metres_per_unit`"):
            units_read(tmp_path, [record])


def test_a_cut_coordinate_system_is_not_taken_for_metres(tmp_path):
    scan, path = make_scan(), tmp_path / "in.las"
    scan.evlrs = laspy.vlrs.vlrlist.VLRList([wkt_record(wkt_of(2992))])
    scan.write(path)
    whole = io.read_las(path).pos
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(io.ScanError, match=r"truncated.*`metres_per_unit`"):
        io.read_las(path)
    assert io.read_las(path, metres_per_unit=FOOT).pos.equal(whole)


@pytest.mark.parametrize(
    ("name", "unit"), [("autzen_trim.laz", FOOT), ("autzen-thin-srs.las", FOOT), ("test1_4.las", US_FOOT)]
)
def test_real_files_in_feet(scans, name, unit):
    path = scans / "formats" / name
    assert np.allclose(io.read_las(path).pos.cpu(), laspy.read(path).xyz * unit, rtol=1e-12)


def with_counts(path, point_format, legacy, extended):
    scan = make_scan(point_format)
    scan.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("mine", 2, "", bytes(999))])
    scan.withheld = np.zeros(300, np.uint8)
    scan.write(path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, 107, legacy)
    struct.pack_into("<Q", content, 247, extended)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_a_wrong_count_neither_hides_points_nor_makes_any_up(tmp_path, suffix):
    path = tmp_path / f"in.{suffix}"
    for legacy, extended in (300, 0), (7, 300):
        assert len(io.read_las(with_counts(path, 1, legacy, extended)).pos) == 300
    for point_format, count, cause in (1, 0, "more points"), (6, 299, "more points"), (6, 301, "truncated"):
        with pytest.raises(io.ScanError, match=f"in.{suffix} .*{cause}"):
            io.read_las(with_counts(path, point_format, 0, count))


@pytest.mark.parametrize("trailing", [bytes(320), b"signed by some program, at some length"])
def test_trailing_bytes_are_not_points(source, trailing):
    before = io.read_las(source).pos
    source.write_bytes(source.read_bytes() + trailing)
    assert io.read_las(source).pos.equal(before)


def test_accents_and_records_survive(tmp_path):
    scan, source = make_scan(), tmp_path / "in.las"
    scan.header.generating_software = "ReleveX"
    scan.header.vlrs.append(laspy.VLR("mine", 1, "ReleveX", b"before"))
    scan.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("mine", 2, "ReleveX", b"after")])
    scan.write(source)
    source.write_bytes(source.read_bytes().replace(b"ReleveX", "Relevés".encode("latin-1")))
    copy = label_all(source, tmp_path / "out.laz")
    assert copy.header.generating_software == copy.vlrs.get_by_id("mine")[0].description == b"Relev\xe9s"
    assert copy.evlrs[0].record_data == b"after"
    source.write_bytes(source.read_bytes()[:-2])
    with pytest.raises(io.ScanError, match="truncated"):
        io.check_writable(source, tmp_path / "out.laz")


@pytest.mark.parametrize("changes", [{0: 1, 12: 0, 13: 0}, {38: 9}], ids=["LASzip 1", "unknown version"])
def test_an_old_compressor_is_named(tmp_path, changes):
    make_scan(1, "1.2").write(source := tmp_path / "in.laz")
    raw = bytearray(source.read_bytes())
    for place, value in changes.items():
        raw[raw.index(b"laszip encoded") + 52 + place] = value
    source.write_bytes(raw)
    with pytest.raises(io.ScanError, match="old or unknown compressor"):
        io.read_las(source)


def test_waveforms_that_cannot_be_found_are_refused(tmp_path):
    scan = make_scan(4, "1.3")
    scan.header.global_encoding.waveform_data_packets_internal = True
    scan.write(tmp_path / "in.las")
    with pytest.raises(io.ScanError, match="waveforms"):
        label_all(tmp_path / "in.las", tmp_path / "out.las")


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
def test_a_full_disk_leaves_the_old_file(source, tmp_path, name):
    resource = pytest.importorskip("resource")
    (tmp_path / name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{name} was not written"):
            label_all(source, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / name).read_text() == "old" and len(list(tmp_path.iterdir())) == 2


def test_mistakes_are_named_and_write_nothing(source, tmp_path):
    output, two = tmp_path / "out.las", torch.tensor([0, 1])
    make_scan(1, "1.2").write(old := tmp_path / "old.las")
    for message, arguments in {
        "never overwritten": (source, source, two, two),
        r"\.las or \.laz": (source, tmp_path / "out.txt", two, two),
        "not a folder": (source, source / "out.las", two, two),
        "from 0 to 31, not 64": (old, output, two * 64, two),
        "from 0 to 255, not -1": (source, output, -two, two),
        "distinct places": (source, output, two, two * 0),
        "among the 300": (source, output, two, two * 300),
        "one for each row": (source, output, two[:1], two),
        "'intensity' of another kind": (source, output, two, two, {"intensity": two}),
    }.items():
        with pytest.raises(ValueError, match=message):
            io.write_labels(*arguments)
    with pytest.raises(io.ScanError, match=r"no dimension 'red'; it has .*intensity"):
        io.read_las(source, ["red"])
    assert sorted(tmp_path.iterdir()) == [source, old]
