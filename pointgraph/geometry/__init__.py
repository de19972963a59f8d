"""Neighbour search, sampling, normals, voxels and space-filling curves."""

from pointgraph.geometry.curves import curve_order
from pointgraph.geometry.interpolation import knn_interpolate
from pointgraph.geometry.neighbors import knn, knn_graph, radius, radius_graph
from pointgraph.geometry.normals import estimate_normals
from pointgraph.geometry.sampling import fps
from pointgraph.geometry.strides import StridedTaps
from pointgraph.geometry.taps import Taps

__all__ = [
    "StridedTaps",
    "Taps",
    "curve_order",
    "estimate_normals",
    "fps",
    "knn",
    "knn_graph",
    "knn_interpolate",
    "radius",
    "radius_graph",
]
