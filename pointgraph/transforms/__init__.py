"""PyG transforms on our geometry. They need no compiled extension, and work in `DataLoader` workers.

None lets one cloud of `data.batch` affect another.
"""

from pointgraph.transforms.augmentation import RandomFlip, RandomRotate
from pointgraph.transforms.features import EstimateNormals, HeightAboveGround
from pointgraph.transforms.graphs import KNNGraph, RadiusGraph
from pointgraph.transforms.selection import RandomCrop, RemoveNoise, SpatialSort, VoxelSubsample

__all__ = [
    "EstimateNormals",
    "HeightAboveGround",
    "KNNGraph",
    "RadiusGraph",
    "RandomCrop",
    "RandomFlip",
    "RandomRotate",
    "RemoveNoise",
    "SpatialSort",
    "VoxelSubsample",
]
