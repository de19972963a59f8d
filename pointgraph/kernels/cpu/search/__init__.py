"""The methods of neighbour search that `neighbors.py` chooses between."""
