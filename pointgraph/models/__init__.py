"""Backbones made of layers."""

from pointgraph.models.encoder import PointEncoder
from pointgraph.models.unet import PointUNet

__all__ = ["PointEncoder", "PointUNet"]
