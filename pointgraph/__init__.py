"""Graph-native transformer layers for point clouds."""

from pointgraph import functional, models, terrain, tiling, transforms
from pointgraph.functional import attention_backend
from pointgraph.geometry import curve_order, fps, knn, knn_graph, knn_interpolate, radius, radius_graph
from pointgraph.kernels import disable_kernels
from pointgraph.layers import (
    Attention,
    CrossAttention,
    CrossAttentionBlock,
    DistanceEncoding,
    EdgeEncoding,
    FourierEmbedding,
    PatchEmbedding,
    RelativeEncoding,
    RotaryEncoding,
    TransformerBlock,
    TransformerConv,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
    VoxelPool,
)
from pointgraph.models import Hierarchy, PointEncoder, PointUNet, to_onnx
from pointgraph.patterns import KNN, Global, Graph, Groups, Neighborhood, Pattern, Radius, Window, attention_mask

__version__ = "0.1.0"

__all__ = [
    "KNN",
    "Attention",
    "CrossAttention",
    "CrossAttentionBlock",
    "DistanceEncoding",
    "EdgeEncoding",
    "FourierEmbedding",
    "Global",
    "Graph",
    "Groups",
    "Hierarchy",
    "Neighborhood",
    "PatchEmbedding",
    "Pattern",
    "PointEncoder",
    "PointUNet",
    "Radius",
    "RelativeEncoding",
    "RotaryEncoding",
    "TransformerBlock",
    "TransformerConv",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "VoxelPool",
    "Window",
    "attention_backend",
    "attention_mask",
    "curve_order",
    "disable_kernels",
    "fps",
    "functional",
    "knn",
    "knn_graph",
    "knn_interpolate",
    "models",
    "radius",
    "radius_graph",
    "terrain",
    "tiling",
    "to_onnx",
    "transforms",
]
