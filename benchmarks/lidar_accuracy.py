"""Score a model of the LiDAR example, with the default classes, on real scans and beside the SMRF ground filter."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import laspy
import numpy as np
import pysmrf

_EXAMPLE = Path(__file__).parents[1] / "examples/segment_lidar.py"
_SURVEYS = ["aerial/*_77060_*", "scans/test_semis_2021_*", "scans/Semis_2022_*", "scans/test_semis_2023_*"]
_SAMPLES = "isprs/samp*"
_CLASSES = {"Ground": [2], "Vegetation": [3, 4, 5], "Building": [6]}


def _codes(paths: list[Path]) -> np.ndarray:
    return np.concatenate([laspy.read(path).classification for path in paths])


def _print_row(name: str, cells: list[str]) -> None:
    print(f"| {name} | {' | '.join(cells)} |")


def _print_surveys(data: Path, predicted: Path) -> None:
    _print_row("Scans", [*_CLASSES, "mIoU"])
    for pattern in _SURVEYS:
        paths = sorted(data.glob(pattern))
        truth, guess = _codes(paths), _codes([predicted / path.name for path in paths])
        is_scored, scores = (truth >= 2) & (truth <= 6), []
        for codes in _CLASSES.values():
            is_true, is_guessed = np.isin(truth[is_scored], codes), np.isin(guess[is_scored], codes)
            scores.append((is_true & is_guessed).sum() / (is_true | is_guessed).sum() if is_true.any() else np.nan)
        _print_row(f"`{pattern}`", [f"{score:.3f}" for score in [*scores, np.nanmean(scores)]])


def _print_ground_errors(data: Path, predicted: Path) -> None:
    paths, errors = sorted(data.glob(_SAMPLES)), {"This model": [], "SMRF": []}
    for path in paths:
        is_ground = _codes([path]) == 2
        smrf = pysmrf.classify(
            *laspy.read(path).xyz.T,
            cellsize=1,
            windows=18,
            slope_threshold=0.15,
            elevation_threshold=0.5,
            elevation_scaler=1.25,
        )
        errors["This model"].append(((_codes([predicted / path.name]) == 2) != is_ground).mean())
        errors["SMRF"].append((smrf.is_ground != is_ground).mean())
    _print_row("Total error, %", [*(path.stem.removeprefix("samp") for path in paths), "Mean"])
    for name, shares in errors.items():
        _print_row(name, [*(f"{100 * share:.1f}" for share in shares), f"{100 * np.mean(shares):.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `predict`.")
    parser.add_argument("model", type=Path, help="what `train` was given as --out")
    given, options = parser.parse_known_args()
    data = Path(os.environ["POINTGRAPH_DATA"])
    with tempfile.TemporaryDirectory() as folder:
        for path in (path for pattern in [*_SURVEYS, _SAMPLES] for path in data.glob(pattern)):
            shutil.copy(path, folder)
        command = [sys.executable, _EXAMPLE, "predict", given.model, folder, predicted := Path(folder, "out"), *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        _print_surveys(data, predicted)
        print()
        _print_ground_errors(data, predicted)


if __name__ == "__main__":
    main()
