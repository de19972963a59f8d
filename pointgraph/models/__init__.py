"""Backbones made of layers."""

from pointgraph.models.backbone import from_pretrained
from pointgraph.models.encoder import PointEncoder
from pointgraph.models.hierarchy import Hierarchy, to_onnx
from pointgraph.models.optimization import parameter_groups
from pointgraph.models.preprocessing import Preprocessing
from pointgraph.models.ptv3 import PointTransformerV3
from pointgraph.models.released import list_pretrained
from pointgraph.models.unet import PointUNet
from pointgraph.models.volt import Volt

__all__ = [
    "Hierarchy",
    "PointEncoder",
    "PointTransformerV3",
    "PointUNet",
    "Preprocessing",
    "Volt",
    "from_pretrained",
    "list_pretrained",
    "parameter_groups",
    "to_onnx",
]
