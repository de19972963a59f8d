"""Scores and pictures."""

from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from lidar.task import DEFAULT_CLASSES, UNSCORED
from pointgraph import plot

_COLORS = ("#c9b08a", "#2e8b47", "#c8442f")


def print_scores(title: str, names: list[str], truth: Tensor, predicted: Tensor) -> None:
    """Print each class's intersection over union, and their mean over the classes that occur."""
    count, scored = len(names), truth != UNSCORED
    truth, predicted = truth[scored], predicted[scored].long()
    hits = truth[truth == predicted].bincount(minlength=count)
    guesses = predicted[predicted != UNSCORED].bincount(minlength=count)  # Noise is in no class, so it is a miss.
    iou = hits / (truth.bincount(minlength=count) + guesses - hits)
    print(f"IoU on {title}")
    for name, value in [*zip(names, iou, strict=True), ("mIoU", iou.nanmean())]:
        print(f"  {name:<11} {value:.3f}")


def save_picture(names: list[str], pos: Tensor, truth: Tensor, predicted: Tensor, path: Path) -> None:
    """Truth beside prediction, from above."""
    shown, colors = slice(None, None, 1 + len(pos) // 500_000), _COLORS if names == list(DEFAULT_CLASSES) else None
    figure = Figure(figsize=(11, 6), layout="constrained")
    for ax, title, classes in zip(figure.subplots(1, 2), ("Truth", "Prediction"), (truth, predicted), strict=True):
        plot.cloud(pos[shown], classes[shown].long(), names=names, colors=colors, ax=ax).set_title(title)
    figure.savefig(path, dpi=130)
