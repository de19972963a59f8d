"""The units of a LAS file's coordinates, from its WKT or its GeoTIFF keys."""

import laspy
import pyproj
from laspy.vlrs.known import GeoDoubleParamsVlr, GeoKeyDirectoryVlr, WktCoordinateSystemVlr
from pyproj.database import get_codes, get_units_map

_MODEL, _GEOGRAPHIC_CRS, _PROJECTED_CRS, _UNIT, _UNIT_SIZE = 1024, 2048, 3072, 3076, 3077
_VERTICAL_CRS, _VERTICAL_UNIT = 4096, 4099
_GEOGRAPHIC_MODEL, _GEOCENTRIC_MODEL, _USER_DEFINED = 2, 3, 32767
_NOT_PROJECTED = "its coordinates are degrees or geocentric; project them first"


def read_units(header: laspy.LasHeader) -> tuple[float, float]:
    """Metres in a horizontal and in a vertical unit. The WKT goes first, and the keys fill in what it leaves out."""
    records = [*header.vlrs, *(header.evlrs or [])]
    keys = _geo_keys(records)
    texts = [record for record in records if isinstance(record, WktCoordinateSystemVlr) and record.string.strip("' ")]
    horizontal, vertical = _crs_units(texts[-1].parse_crs()) if texts else (None, None)
    horizontal = horizontal or _horizontal_unit(keys) or 1.0
    return horizontal, vertical or _vertical_unit(keys) or horizontal


def _crs_units(crs: pyproj.CRS) -> tuple[float | None, float | None]:
    if crs.is_geographic or crs.is_geocentric:
        raise ValueError(_NOT_PROJECTED)
    sizes = {axis.direction == "up": axis.unit_conversion_factor for axis in crs.axis_info}
    return sizes.get(False), sizes.get(True)


def _geo_keys(records: list[laspy.vlrs.vlr.IVLR]) -> dict[int, float]:
    """laspy turns keys into a coordinate system only by its EPSG code, which drops the units that they give."""
    doubles = [each.value for record in records if isinstance(record, GeoDoubleParamsVlr) for each in record.doubles]
    keys = {}
    for key in (key for record in records if isinstance(record, GeoKeyDirectoryVlr) for key in record.geo_keys):
        if key.tiff_tag_location == 0 and key.value_offset:  # Zero means undefined.
            keys[key.id] = key.value_offset
        elif key.id == _UNIT_SIZE and key.value_offset < len(doubles):
            keys[key.id] = doubles[key.value_offset]
    return keys


def _unit_size(code: float | None) -> float | None:
    units = get_units_map("EPSG", "linear", allow_deprecated=True).values()
    return next((unit.conv_factor for unit in units if unit.code == str(code)), None)


def _horizontal_unit(keys: dict[int, float]) -> float | None:
    has_projection = _PROJECTED_CRS in keys
    looks_geographic = _MODEL not in keys and _GEOGRAPHIC_CRS in keys and _UNIT not in keys
    if not has_projection and (looks_geographic or keys.get(_MODEL) in (_GEOGRAPHIC_MODEL, _GEOCENTRIC_MODEL)):
        raise ValueError(_NOT_PROJECTED)
    if size := _unit_size(keys.get(_UNIT)) or keys.get(_UNIT_SIZE):
        return size
    if has_projection and keys[_PROJECTED_CRS] < _USER_DEFINED:
        return _crs_units(pyproj.CRS.from_epsg(int(keys[_PROJECTED_CRS])))[0]
    if _UNIT in keys:
        raise ValueError(f"its GeoTIFF keys name the unknown unit {keys[_UNIT]}; give the metres per unit yourself")
    return None


def _vertical_unit(keys: dict[int, float]) -> float | None:
    if size := _unit_size(keys.get(_VERTICAL_UNIT)):
        return size
    # Old files put a datum's code here, which says nothing about units.
    if _VERTICAL_CRS in keys and str(keys[_VERTICAL_CRS]) in get_codes("EPSG", "VERTICAL_CRS", allow_deprecated=True):
        return pyproj.CRS.from_epsg(int(keys[_VERTICAL_CRS])).axis_info[0].unit_conversion_factor
    return None
