"""Classify the points of an aerial LiDAR scan as ground, vegetation and building, or into classes of your own.

With no arguments, it trains and predicts on a small generated town. Both commands also run under `torchrun`.
"""

import argparse
import math
import sys
from pathlib import Path

from lidar.commands import USER_ERRORS, VIEWS, predict, train
from lidar.task import DEFAULT_CLASSES, Task, parse_classes, parse_features
from lidar.town import write_town


def demo() -> None:
    out = Path("runs/demo")
    print("The data is generated: this score says nothing about real scans.")
    *tiles, held_out = paths = [out / f"town_{seed}.laz" for seed in range(4)]
    for seed, path in enumerate(paths):
        write_town(path, seed)
    train(tiles, [held_out], out, Task(DEFAULT_CLASSES), minutes=0.4)
    predict(out, held_out, out / "classified.laz")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command")
    trainer = commands.add_parser("train", help="learn from labelled LAS or LAZ files")
    trainer.add_argument("tiles", type=Path, nargs="+", metavar="TILE", help="files, or folders of them")
    trainer.add_argument("--val", type=Path, nargs="+", default=[], metavar="TILE", help="files to score the model on")
    trainer.add_argument("--out", type=Path, required=True, metavar="DIR", help="folder for the model and a picture")
    trainer.add_argument("--minutes", type=positive, default=10.0, metavar="M", help="time to train (default: 10)")
    trainer.add_argument("--seed", type=int, default=0)
    trainer.add_argument(
        "--classes",
        nargs="+",
        metavar="NAME=CODES",
        help="ASPRS codes, of which the first is written, and 'other' for all the rest "
        "(default: ground=2 vegetation=5,3,4 building=6)",
    )
    trainer.add_argument(
        "--features", nargs="+", default=[], metavar="NAME", help="more inputs: intensity, rgb, or any other dimension"
    )
    predictor = commands.add_parser("predict", help="write a copy of a scan with new classes")
    predictor.add_argument("folder", type=Path, metavar="DIR", help="what train was given as --out")
    predictor.add_argument("source", type=Path, metavar="INPUT", help="a file, or a folder of them")
    predictor.add_argument("output", type=Path, metavar="OUTPUT", help="a file, or a folder whose files count as done")
    predictor.add_argument("--confidence", action="store_true", help="add a dimension: the chosen class's probability")
    predictor.add_argument(
        "--views", type=int, choices=range(1, 9), default=VIEWS, help="turns that vote (default: %(default)s)"
    )
    for command in (trainer, predictor):
        command.add_argument(
            "--metres-per-unit",
            type=positive,
            help="0.3048 for feet (default: from the file's coordinate system, or 1)",
        )
        command.add_argument("--vertical-metres-per-unit", type=positive, help="for heights, where they differ")
    return parser


def run(given: argparse.Namespace) -> None:
    if given.command is None:
        return demo()
    units = given.metres_per_unit, given.vertical_metres_per_unit or given.metres_per_unit
    if given.command == "predict":
        return predict(given.folder, given.source, given.output, units, given.confidence, given.views)
    task = Task(parse_classes(given.classes) if given.classes else DEFAULT_CLASSES, parse_features(given.features))
    return train(given.tiles, given.val, given.out, task, given.minutes, given.seed, units)


def main() -> None:
    try:
        run(make_parser().parse_args())
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
