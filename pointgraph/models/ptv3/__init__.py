"""Point Transformer V3 and its family: Sonata, Concerto, Utonia and LitePT."""

from pointgraph.models.ptv3.model import PointTransformerV3

__all__ = ["PointTransformerV3"]
