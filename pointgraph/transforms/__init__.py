"""PyG transforms on our geometry. They need no compiled extension, and work in `DataLoader` workers.

Each treats the clouds of `data.batch` apart.
"""

from pointgraph.transforms.features import HeightAboveGround
from pointgraph.transforms.graphs import KNNGraph, RadiusGraph
from pointgraph.transforms.selection import RandomCrop, RemoveNoise, SpatialSort, VoxelSubsample

__all__ = ["HeightAboveGround", "KNNGraph", "RadiusGraph", "RandomCrop", "RemoveNoise", "SpatialSort", "VoxelSubsample"]
