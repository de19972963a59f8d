"""Draw a scan, coloured by the three principal components of a Sonata, Concerto or Utonia encoder's features."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pointgraph import PointTransformerV3, list_pretrained, plot
from pointgraph.io import read_las

COARSE_STAGES = 3  # The finer ones mostly describe a point's surface, and these its object.


def read_scan(path: Path) -> Data:
    """Coordinates, colours from 0 to 255, which are zero if the file has none, and any normals."""
    columns = torch.from_numpy(np.load(path)) if path.suffix == ".npy" else read_las(path).pos
    if columns.dim() != 2 or columns.shape[1] not in (3, 6, 9) or not len(columns):
        raise SystemExit(f"{path} must hold points with 3, 6 or 9 columns, but has shape {tuple(columns.shape)}")
    pos, *others = columns.double().split(3, dim=1)
    return Data(pos=pos, color=torch.zeros_like(pos)).update(dict(zip(("color", "normal"), others, strict=False)))


def load_model(source: str, variant: str) -> PointTransformerV3:
    """A released or saved model, or a checkpoint file with Sonata's preprocessing."""
    if not Path(source).is_file():
        return PointTransformerV3.from_pretrained(source)
    model = PointTransformerV3.from_checkpoint(source, variant)
    model.preprocessing = list_pretrained()["sonata"].preprocessing
    return model


def principal_colours(features: Tensor) -> Tensor:
    """`(N, 3)` from 0 to 1. Each component's extreme 2% at either end are clipped."""
    centred = features - features.mean(0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -3:].flip(1)
    components = centred @ axes
    low, high = components.quantile(torch.tensor([0.02, 0.98]), dim=0)
    return ((components - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)


@torch.no_grad()
def colour_points(model: PointTransformerV3, x: Tensor, pos: Tensor) -> Tensor:
    """A colour for each point, from the features of the coarse stages side by side."""
    stages = model.features(x, pos)
    features = stages[-1].x
    for _ in range(min(COARSE_STAGES, len(stages)) - 1):
        coarse = stages.pop()
        features = torch.cat([stages[-1].x, coarse.unpool(features)], dim=1)
    colours = principal_colours(features)
    for stage in reversed(stages):
        colours = stage.unpool(colours)
    return colours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name such as sonata, whose weights are CC-BY-NC-4.0, or a checkpoint file")
    parser.add_argument("scan", type=Path, help="LAS, LAZ, or .npy with xyz and then optional colours and normals")
    parser.add_argument(
        "--variant", choices=["sonata", "utonia"], default="sonata", help="of a file; Concerto is sonata"
    )
    parser.add_argument("--scale", type=float, help="multiplies the coordinates (default: the model's, or 1)")
    parser.add_argument("--view", choices=["top", "front", "side"], default="top")
    parser.add_argument("--out", type=Path, default=Path("features.png"), help="(default: features.png)")
    arguments = parser.parse_args()

    model = load_model(arguments.model, arguments.variant)
    if arguments.scale is not None:
        model.preprocessing = replace(model.preprocessing, scale=arguments.scale)
    scan = model.preprocess(read_scan(arguments.scan))
    pos, colours = scan.pos, colour_points(model, scan.x, scan.pos)
    palette, labels = colours.unique(dim=0, return_inverse=True)
    plot.cloud(pos, labels, colors=palette.tolist(), view=arguments.view).figure.savefig(arguments.out, dpi=200)
    print(f"drew {len(pos):,} points in {arguments.out}")


if __name__ == "__main__":
    main()
