"""Noise and ground in scans from above, whose third coordinate points up. The default lengths suit metres."""

from pointgraph.terrain.heights import height_above_ground
from pointgraph.terrain.noise import find_noise

__all__ = ["find_noise", "height_above_ground"]
