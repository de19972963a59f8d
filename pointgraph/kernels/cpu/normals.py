"""Normals straight from the search's lists of neighbours, by the method that `geometry/normals.py` defines."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu import neighbors
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper
from pointgraph.kernels.operands import Search

Vector = tuple[float, float, float]
Symmetric = tuple[float, float, float, float, float, float]
"""A matrix's entries xx, yy, zz, xy, xz and yz."""

_POINTS_PER_TASK = 256


@helper
def _scatter_matrix(points: ndarray, row: int, others: ndarray) -> Symmetric:
    """Of a point and its neighbours, from offsets, which keep their digits far from the origin."""
    sum_x = sum_y = sum_z = xx = yy = zz = xy = xz = yz = 0.0
    for rank in range(np.uint64(len(others))):
        other = np.uint32(others[rank])
        x, y, z = (
            points[other, 0] - points[row, 0],
            points[other, 1] - points[row, 1],
            points[other, 2] - points[row, 2],
        )
        sum_x, sum_y, sum_z = sum_x + x, sum_y + y, sum_z + z
        xx, yy, zz = xx + x * x, yy + y * y, zz + z * z
        xy, xz, yz = xy + x * y, xz + x * z, yz + y * z
    count = len(others) + 1
    x, y, z = sum_x / count, sum_y / count, sum_z / count
    return xx - sum_x * x, yy - sum_y * y, zz - sum_z * z, xy - sum_x * y, xz - sum_x * z, yz - sum_y * z


@helper
def _with_unit_trace(matrix: Symmetric) -> Symmetric:
    xx, yy, zz, xy, xz, yz = matrix
    scale = 1 / max(xx + yy + zz, np.finfo(np.float64).tiny)
    return xx * scale, yy * scale, zz * scale, xy * scale, xz * scale, yz * scale


@helper
def _dot(first: Vector, second: Vector) -> float:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@helper
def _unit(vector: Vector) -> Vector:
    scale = 1 / math.sqrt(_dot(vector, vector))
    return vector[0] * scale, vector[1] * scale, vector[2] * scale


@helper
def _columns(matrix: Symmetric) -> tuple[Vector, Vector, Vector]:
    xx, yy, zz, xy, xz, yz = matrix
    return (xx, xy, xz), (xy, yy, yz), (xz, yz, zz)


@helper
def _projector(scatter: Symmetric, squarings: int, tolerance: float) -> Symmetric:
    xx, yy, zz, xy, xz, yz = _with_unit_trace(scatter)
    xx, yy, zz = xx + tolerance, yy + tolerance, zz + tolerance
    diagonal = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    off_diagonal = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    power = _with_unit_trace((*diagonal, *off_diagonal))
    for _ in range(squarings):
        x, y, z = _columns(power)
        square = _dot(x, x), _dot(y, y), _dot(z, z), _dot(x, y), _dot(x, z), _dot(y, z)
        power = _with_unit_trace(square)
        if square[0] + square[1] + square[2] > 1 - 1e-12:  # One eigenvalue is left, so nothing changes any more.
            break
    return power


@Kernel
def _fit(
    start: int,
    stop: int,
    points: ndarray,
    lists: neighbors.Lists,
    directions: ndarray,
    squarings: int,
    tolerance: float,
    normals: ndarray,
) -> None:
    offsets, table, counts = lists
    for row in range(start, stop):
        scatter = _scatter_matrix(points, row, table[offsets[row] : offsets[row] + counts[row]])
        x, y, z = _columns(_projector(scatter, squarings, tolerance))
        own = min(row, len(directions) - 1)
        direction = directions[own, 0], directions[own, 1], directions[own, 2]
        normal = _dot(x, direction), _dot(y, direction), _dot(z, direction)
        if _dot(normal, normal) <= tolerance * _dot(direction, direction):
            normal = x if x[0] >= max(y[1], z[2]) else (y if y[1] >= z[2] else z)
        normal = _unit(normal)
        sign = -1.0 if _dot(normal, direction) < 0 else 1.0
        normals[row, 0], normals[row, 1], normals[row, 2] = sign * normal[0], sign * normal[1], sign * normal[2]


def estimate(request: Search, directions: Tensor, squarings: int, tolerance: float) -> Tensor:
    """`(N, 3)` normals through the neighbours that `request` finds, turned along one or `N` `directions`."""
    points, lists = request.points, neighbors.find_lists(request)
    normals = torch.empty_like(points)
    _fit.parallel(len(points), _POINTS_PER_TASK, points, lists, directions, squarings, tolerance, normals)
    return normals
