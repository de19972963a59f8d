"""Backbones made of layers."""

from pointgraph.models.encoder import PointEncoder
from pointgraph.models.hierarchy import Hierarchy, to_onnx
from pointgraph.models.ptv3 import PointTransformerV3
from pointgraph.models.unet import PointUNet

__all__ = ["Hierarchy", "PointEncoder", "PointTransformerV3", "PointUNet", "to_onnx"]
