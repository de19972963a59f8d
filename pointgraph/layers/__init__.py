"""Transformer layers, position encodings and pooling."""

from pointgraph.layers.attention import Attention
from pointgraph.layers.block import TransformerBlock
from pointgraph.layers.convolution import VoxelConv
from pointgraph.layers.cross import CrossAttention, CrossAttentionBlock
from pointgraph.layers.decoder_layer import TransformerDecoderLayer
from pointgraph.layers.encoder_layer import TransformerEncoderLayer
from pointgraph.layers.fourier import FourierEmbedding
from pointgraph.layers.patches import PatchEmbedding
from pointgraph.layers.pooling import Pooled, VoxelPool
from pointgraph.layers.positions import DistanceEncoding, EdgeEncoding, RelativeEncoding, RotaryEncoding
from pointgraph.layers.stacks import TransformerDecoder, TransformerEncoder
from pointgraph.layers.strided import InverseVoxelConv, StridedVoxelConv
from pointgraph.layers.transformer_conv import FusedTransformerConv as TransformerConv

__all__ = [
    "Attention",
    "CrossAttention",
    "CrossAttentionBlock",
    "DistanceEncoding",
    "EdgeEncoding",
    "FourierEmbedding",
    "InverseVoxelConv",
    "PatchEmbedding",
    "Pooled",
    "RelativeEncoding",
    "RotaryEncoding",
    "StridedVoxelConv",
    "TransformerBlock",
    "TransformerConv",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "VoxelConv",
    "VoxelPool",
]
