"""The parts of `segment_lidar.py`."""
