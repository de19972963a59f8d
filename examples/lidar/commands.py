"""What `train` and `predict` do, in one process or under `torchrun`."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch_geometric.data import Data

from lidar import checkpoints
from lidar.crops import Crops
from lidar.model import Model, classify, untrained
from lidar.report import print_scores, save_picture
from lidar.scans import noise_codes, read_scan, scans_in
from lidar.task import UNSCORED, InputError, Task
from lidar.training import fit, stop_requests
from pointgraph.io import ScanError, check_writable, write_labels
from pointgraph.io.reading import Units
from pointgraph.transforms import RemoveNoise

USER_ERRORS = InputError, ScanError, OSError
VIEWS = 2


def _pick_device() -> torch.device:
    """This process's GPU, if there is one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def _processes() -> Iterator[tuple[int, int]]:
    """This process's rank, and their number. All leave together: `torchrun` kills the rest when one fails."""
    if not distributed.is_torchelastic_launched():
        yield 0, 1
        return
    distributed.init_process_group(timeout=timedelta(days=7))
    yield distributed.get_rank(), distributed.get_world_size()
    distributed.barrier()
    distributed.destroy_process_group()


def _read_labelled(paths: list[Path], task: Task, units: Units) -> list[Data]:
    scans = []
    for path in (file for given in paths for file in scans_in(given)):
        scan = read_scan(path, task.features, units)
        if not len(scan.pos):
            raise InputError(f"{path} holds no points that are not withheld")
        scan.y = task.labels(scan.code)
        if (scan.y == UNSCORED).all():
            raise InputError(f"{path} has no labels to learn from: no point has one of the codes in {task.classes}")
        scans.append(scan)
    return scans


def train(
    tiles: list[Path], val: list[Path], out: Path, task: Task, minutes: float, seed: int = 0, units: Units = None
) -> None:
    scans, held_out = _read_labelled(tiles, task, units), _read_labelled(val, task, units)
    if len({scan.fields.shape[1] for scan in scans + held_out}) > 1:
        raise InputError(f"{task.features} do not have the same number of columns in all files")
    task.calibrate(torch.cat([scan.fields for scan in scans]))
    for label, name in enumerate(task.classes):
        if not any((scan.y == label).any() for scan in scans):
            print(f"warning: no training point is '{name}', so the model cannot learn it", file=sys.stderr)
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):
        raise InputError(f"{out} is not a folder that you may write to")
    device = _pick_device()
    with _processes() as (rank, _):
        torch.manual_seed(seed + rank)
        model, crops = untrained(task), Crops([RemoveNoise()(scan) for scan in scans], task)
        model.network.to(device)
        with stop_requests() as stop:
            fit(model, crops, minutes, stop)
            if rank == 0:
                _save(model, out, is_finished=not stop.is_set())
    if stop.is_set():
        raise KeyboardInterrupt
    if rank == 0:
        title = "the validation tiles" if held_out else "the training tiles (pass --val for a fair score)"
        _report(model, held_out or scans, title, out / "prediction.png")


def _save(model: Model, out: Path, is_finished: bool) -> None:
    path = out / checkpoints.NAME
    if not is_finished and path.exists():  # It may be a far better model than this one.
        kept = out / f"model.{path.stat().st_mtime_ns}.pt"
        shutil.copy2(path, kept)
        print(f"Kept the earlier model as {kept}")
    checkpoints.save(model, out)
    print(f"Saved {path}" if is_finished else f"Stopped early, and saved {path}", flush=True)


def _report(model: Model, scans: list[Data], title: str, picture: Path) -> None:
    names, predictions = list(model.task.classes), [classify(model, scan, VIEWS)[0] for scan in scans]
    print_scores(title, names, torch.cat([scan.y for scan in scans]), torch.cat(predictions))
    save_picture(names, scans[0].pos, scans[0].y, predictions[0], picture)
    print(f"Saved {picture}")


def predict(
    folder: Path, source: Path, output: Path, units: Units = None, confidence: bool = False, views: int = VIEWS
) -> None:
    model = checkpoints.load(folder, _pick_device())
    is_folder, failures = source.is_dir(), []
    if is_folder and output.exists() and (output.samefile(source) or not output.is_dir()):
        raise InputError(f"{output} must be a folder, and not the input, which is never overwritten")
    files = scans_in(source)
    with _processes() as (rank, count):
        for path in files[rank::count]:
            copy = output / path.name if is_folder else output
            if is_folder and copy.exists():
                print(f"Skipped {path}: {copy} exists")
                continue
            try:
                _label_file(model, path, copy, units, confidence, views, progress=rank == 0)
            except USER_ERRORS as error:  # One bad file does not hold up the others.
                failures.append(str(error))
    if failures:
        raise InputError("\nerror: ".join(failures))


def _label_file(
    model: Model, source: Path, output: Path, units: Units, confidence: bool, views: int, progress: bool
) -> None:
    codes = model.task.codes()
    check_writable(source, output, codes.tolist(), ["confidence"] if confidence else [])
    scan = read_scan(source, model.task.features, units)
    if scan.fields.shape[1] != len(model.task.mean):
        raise InputError(f"{source}: {model.task.features} do not have as many columns as in training")
    labels, shares = classify(model, scan, views, progress)
    written, is_noise = codes[labels.long()], labels == UNSCORED
    written[is_noise] = noise_codes(source, scan.pos, is_noise)
    write_labels(source, output, written, scan.row, {"confidence": shares} if confidence else None)
    print(f"Wrote {output}")
