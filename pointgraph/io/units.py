"""The units of a LAS file's coordinates, from its WKT or its GeoTIFF keys."""

import math
import re
from enum import Enum
from typing import NamedTuple

import pyproj
from laspy.vlrs.known import GeoDoubleParamsVlr, GeoKeyDirectoryVlr
from pyproj.database import get_codes, get_units_map
from pyproj.exceptions import CRSError

from pointgraph.io.errors import ScanError
from pointgraph.io.files import Scan

_WKT, _LIBLAS_WKT = (b"LASF_Projection", 2112), (b"liblas", 2112)
_GEO_KEYS, _GEO_DOUBLES = (b"LASF_Projection", 34735), (b"LASF_Projection", 34736)
_MODEL, _GEOGRAPHIC_CRS, _PROJECTED_CRS, _UNIT, _UNIT_SIZE = 1024, 2048, 3072, 3076, 3077
_VERTICAL_CRS, _VERTICAL_UNIT = 4096, 4099
_GEOGRAPHIC_MODEL, _GEOCENTRIC_MODEL, _USER_DEFINED = 2, 3, 32767
_FIRST_WKT_ONLY_FORMAT = 6
_VERTICAL_KEYWORD = re.compile(r"\b(VERT_?CS|VERTCRS|VERTICALCRS)\s*[\[(]", re.IGNORECASE)


class UnitsError(ScanError):
    """A file's units cannot be told, so the caller has to give them."""


class _Unusable(Enum):
    """Why what a file says about a unit gives no length."""

    NOT_PROJECTED = "has coordinates that are degrees or geocentric; project them first, or"
    DATUM_ONLY = "names no projection, so its coordinates may be degrees; project them first, or"
    UNREADABLE = "has an unreadable coordinate system;"
    UNKNOWN_UNIT = "names an unknown unit in its GeoTIFF keys;"
    UNCLEAR_HEIGHTS = "has a vertical coordinate system whose unit is unclear;"
    CUT = "is truncated in the records after its points, where its coordinate system may have been;"


_Size = float | _Unusable | None
"""Metres in a unit, or `None` where the file is silent."""


class _Stated(NamedTuple):
    horizontal: _Size = None
    vertical: _Size = None


def read_units(scan: Scan, horizontal: float | None, vertical: float | None) -> tuple[float, float]:
    """Metres in a horizontal and in a vertical unit. The file is asked only for those that are not given."""
    if horizontal is not None and vertical is not None:
        return horizontal, vertical
    stated = _stated_units(scan)
    horizontal = _usable(scan, stated.horizontal, 1.0) if horizontal is None else horizontal
    return horizontal, _usable(scan, stated.vertical, horizontal) if vertical is None else vertical


def _usable(scan: Scan, size: _Size, default: float) -> float:
    if isinstance(size, _Unusable):
        raise UnitsError(f"{scan.path} {size.value} give the size of its units in `metres_per_unit`")
    return default if size is None else size


def _stated_units(scan: Scan) -> _Stated:
    """The header's WKT bit says which record holds. The other fills in what that one leaves out."""
    wkt, keys = _from_wkt(scan), _from_keys(scan)
    if scan.has_cut_records and wkt == keys == _Stated():
        return _Stated(_Unusable.CUT, _Unusable.CUT)
    must_use_wkt = scan.header.global_encoding.wkt or scan.standard.id >= _FIRST_WKT_ONLY_FORMAT
    are_keys_broken = keys.horizontal in (_Unusable.UNREADABLE, _Unusable.UNKNOWN_UNIT, _Unusable.DATUM_ONLY)
    prefers_wkt = must_use_wkt or (are_keys_broken and isinstance(wkt.horizontal, float))
    first, second = (wkt, keys) if prefers_wkt else (keys, wkt)
    if first.horizontal is None:
        return _Stated(second.horizontal, first.vertical or second.vertical)
    is_outdated = _differ(first.horizontal, second.horizontal)  # It is from before a reprojection.
    if is_outdated or second.vertical in (_Unusable.UNREADABLE, _Unusable.NOT_PROJECTED):
        return first
    if first.vertical is _Unusable.UNKNOWN_UNIT:
        return _Stated(first.horizontal, second.vertical or first.vertical)
    return _Stated(first.horizontal, first.vertical or second.vertical)


def _differ(first: _Size, second: _Size) -> bool:
    """Whether these are two different lengths. The two kinds of foot count as one."""
    return isinstance(first, float) and isinstance(second, float) and not math.isclose(first, second, rel_tol=1e-4)


def _from_crs(crs: pyproj.CRS) -> _Stated:
    if crs.is_geographic or crs.is_geocentric:
        return _Stated(_Unusable.NOT_PROJECTED, _Unusable.NOT_PROJECTED)
    sizes = {axis.direction in ("up", "down"): axis.unit_conversion_factor for axis in crs.axis_info}
    return _Stated(sizes.get(False), sizes.get(True))


def _from_wkt(scan: Scan) -> _Stated:
    # Only names can hold bytes that are not UTF-8.
    texts = [body.decode(errors="replace").strip("\0' ") for key in (_LIBLAS_WKT, _WKT) for body in scan.bodies(key)]
    if not any(texts):
        return _Stated()
    text = [text for text in texts if text][-1].partition("\0")[0]
    try:
        stated = _from_crs(pyproj.CRS.from_wkt(text))
    except CRSError:
        return _Stated(_Unusable.UNREADABLE, _Unusable.UNREADABLE)
    if stated.vertical is None and (keyword := _VERTICAL_KEYWORD.search(text)):
        return _Stated(stated.horizontal, _skipped_vertical_unit(text[keyword.start() :], stated.horizontal))
    return stated


def _skipped_vertical_unit(text: str, horizontal: _Size) -> _Size:
    """pyproj skips a vertical system that stands inside or beside the horizontal one, but reads it alone."""
    try:
        axis = pyproj.CRS.from_wkt(text).axis_info[0]
    except CRSError:
        return _Unusable.UNCLEAR_HEIGHTS
    named = get_units_map("EPSG", "linear").get(axis.unit_name)
    if named is None or not _differ(named.conv_factor, axis.unit_conversion_factor):
        return axis.unit_conversion_factor
    # Some writers give every vertical unit the size 1. The name is believed if the horizontal unit bears it out.
    is_borne_out = isinstance(horizontal, float) and not _differ(named.conv_factor, horizontal)
    return horizontal if is_borne_out else _Unusable.UNCLEAR_HEIGHTS


def _from_keys(scan: Scan) -> _Stated:
    try:
        keys = _geo_keys(scan)
    except ValueError:
        return _Stated(_Unusable.UNREADABLE, _Unusable.UNREADABLE)
    return _Stated(_horizontal_unit(keys), _vertical_unit(keys))


def _geo_keys(scan: Scan) -> dict[int, float]:
    """laspy turns keys into a coordinate system only by its EPSG code, which drops the units that they give."""
    keys = {}
    for body in filter(None, scan.bodies(_GEO_KEYS)):
        directory = GeoKeyDirectoryVlr()
        directory.parse_record_data(body)
        for key in directory.geo_keys:
            if key.tiff_tag_location == 0 and key.value_offset:  # Zero means undefined.
                keys[key.id] = key.value_offset
            elif key.id == _UNIT_SIZE:
                parameters = GeoDoubleParamsVlr()
                parameters.parse_record_data(b"".join(scan.bodies(_GEO_DOUBLES)))
                if key.value_offset < len(parameters.doubles):
                    keys[key.id] = parameters.doubles[key.value_offset].value
    return keys


def _unit_size(code: float | None) -> float | None:
    if code is None:
        return None
    units = get_units_map("EPSG", "linear", allow_deprecated=True).values()
    return next((unit.conv_factor for unit in units if unit.code == str(code)), None)


def _horizontal_unit(keys: dict[int, float]) -> _Size:
    has_projection = _PROJECTED_CRS in keys
    if not has_projection and keys.get(_MODEL) in (_GEOGRAPHIC_MODEL, _GEOCENTRIC_MODEL):
        return _Unusable.NOT_PROJECTED
    if not has_projection and _GEOGRAPHIC_CRS in keys and _MODEL not in keys and _UNIT not in keys:
        return _Unusable.DATUM_ONLY
    if size := _unit_size(keys.get(_UNIT)) or keys.get(_UNIT_SIZE):
        return float(size)
    if has_projection and keys[_PROJECTED_CRS] != _USER_DEFINED:
        try:
            return _from_crs(pyproj.CRS.from_epsg(int(keys[_PROJECTED_CRS]))).horizontal
        except CRSError:
            return _Unusable.UNREADABLE
    return _Unusable.UNKNOWN_UNIT if _UNIT in keys else None


def _vertical_unit(keys: dict[int, float]) -> _Size:
    if size := _unit_size(keys.get(_VERTICAL_UNIT)):
        return size
    # Old files put a datum's code here, which says nothing about units.
    if _VERTICAL_CRS in keys and str(keys[_VERTICAL_CRS]) in get_codes("EPSG", "VERTICAL_CRS", allow_deprecated=True):
        return pyproj.CRS.from_epsg(int(keys[_VERTICAL_CRS])).axis_info[0].unit_conversion_factor
    return _Unusable.UNKNOWN_UNIT if _VERTICAL_UNIT in keys else None
