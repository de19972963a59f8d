"""Who may attend to whom: prepared patterns, neighbourhoods and masks."""

from pointgraph.patterns.base import Pattern
from pointgraph.patterns.dense import attention_mask
from pointgraph.patterns.graph import Graph
from pointgraph.patterns.groups import Groups
from pointgraph.patterns.neighborhoods import KNN, Global, Neighborhood, Radius, Window
from pointgraph.patterns.serialized import CurvePatches

__all__ = [
    "KNN",
    "CurvePatches",
    "Global",
    "Graph",
    "Groups",
    "Neighborhood",
    "Pattern",
    "Radius",
    "Window",
    "attention_mask",
]
