"""Classify the points of an aerial LiDAR scan as ground, vegetation or building.

With no arguments, it trains and predicts on a small generated town. `train` also runs under `torchrun`.
"""

import argparse
import math
import os
import sys
from pathlib import Path

import torch
from torch import distributed

from lidar.model import classify, load, save
from lidar.report import print_scores, save_picture
from lidar.scans import InputError, points_of, read_labelled, read_scan, write_classified
from lidar.town import write_town
from lidar.training import fit


def pick_device() -> torch.device:
    """This process's GPU, if there is one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def train(
    tiles: list[Path], val: list[Path], out: Path, minutes: float, seed: int = 0, metres_per_unit: float | None = None
) -> None:
    scans, held_out = ([read_labelled(path, metres_per_unit) for path in paths] for paths in (tiles, val))
    out.mkdir(parents=True, exist_ok=True)
    device = pick_device()
    if distributed.is_torchelastic_launched():
        distributed.init_process_group()
    model = fit(scans, minutes, device, seed)
    if distributed.is_initialized():
        rank = distributed.get_rank()
        distributed.destroy_process_group()
        if rank > 0:
            return
    save(model, out)
    scored = held_out or scans
    predictions = [classify(model, scan, device) for scan in scored]
    title = "the validation tiles" if held_out else "the training tiles (pass --val for a fair score)"
    print_scores(title, torch.cat([scan.y for scan in scored]), torch.cat(predictions))
    save_picture(scored[0].pos, scored[0].y, predictions[0], out / "prediction.png")
    print(f"Saved {out / 'model.pt'} and {out / 'prediction.png'}")


def predict(folder: Path, source: Path, output: Path, metres_per_unit: float | None = None) -> None:
    if output.exists() and output.samefile(source):
        raise InputError(f"{output} is the input, which is never overwritten; choose another name")
    if output.suffix.lower() not in (".las", ".laz"):
        raise InputError(f"{output} must end in .las or .laz")
    device = pick_device()
    model, scan = load(folder, device), read_scan(source)
    write_classified(scan, classify(model, points_of(scan, metres_per_unit), device, progress=True), output)
    print(f"Wrote {output}")


def demo() -> None:
    out = Path("runs/demo")
    print("The data is generated: this score says nothing about real scans.")
    *tiles, held_out = paths = [out / f"town_{seed}.laz" for seed in range(4)]
    for seed, path in enumerate(paths):
        write_town(path, seed)
    train(tiles, [held_out], out, minutes=0.4)
    predict(out, held_out, out / "classified.laz")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(command=demo)
    commands = parser.add_subparsers()
    trainer = commands.add_parser("train", help="learn from labelled LAS or LAZ files")
    trainer.set_defaults(command=train)
    trainer.add_argument("tiles", type=Path, nargs="+", metavar="TILE")
    trainer.add_argument("--val", type=Path, nargs="+", default=[], metavar="TILE", help="files to score the model on")
    trainer.add_argument("--out", type=Path, required=True, metavar="DIR", help="folder for the model and a picture")
    trainer.add_argument("--minutes", type=positive, default=10.0, metavar="M", help="time to train (default: 10)")
    trainer.add_argument("--seed", type=int, default=0)
    predictor = commands.add_parser("predict", help="write a copy of a scan with ASPRS classes 2, 5 and 6")
    predictor.set_defaults(command=predict)
    predictor.add_argument("folder", type=Path, metavar="DIR", help="what train was given as --out")
    predictor.add_argument("source", type=Path, metavar="INPUT")
    predictor.add_argument("output", type=Path, metavar="OUTPUT")
    for command in (trainer, predictor):
        command.add_argument(
            "--metres-per-unit",
            type=positive,
            help="0.3048 for feet (default: from the file's coordinate system, or 1)",
        )
    arguments = vars(parser.parse_args())
    try:
        arguments.pop("command")(**arguments)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
