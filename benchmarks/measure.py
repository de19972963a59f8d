"""Run one suite in this process, and write its results as JSON."""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.timing import Contest, medians, peak_megabytes, with_backward


class Race(NamedTuple):
    """One pass of a contest, forward or with backward."""

    ratio: float
    milliseconds: float
    peer: str
    target: float | None
    megabytes: tuple[float, float] | None
    """Ours and the peer's, in a contest's last pass."""


def race(contest: Contest, trains: bool) -> Race:
    calls = [contest.ours, *contest.peers.values()]
    if trains:
        calls = [with_backward(call, contest.inputs) for call in calls]
    with torch.set_grad_enabled(trains):
        ours, *peers = medians(calls)
        fastest, is_last = peers.index(min(peers)), trains or not contest.inputs
        megabytes = (peak_megabytes(calls[0]), peak_megabytes(calls[1 + fastest])) if is_last else None
    return Race(peers[fastest] / ours, ours, list(contest.peers)[fastest], contest.targets[trains], megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("device")
    parser.add_argument("out", type=Path)
    parser.add_argument("only", nargs="*")
    arguments = parser.parse_args()
    hardware = f"{torch.get_num_threads()} CPU threads"
    if arguments.device != "cpu":
        torch.set_default_device(arguments.device)
        hardware = torch.cuda.get_device_name()
    suite, races = import_module(f"benchmarks.{arguments.suite}"), {}
    for title, make in getattr(suite, "CONTESTS", {}).items():
        if not arguments.only or any(text in title for text in arguments.only):
            torch.manual_seed(0)
            contest = make()
            races[title] = [race(contest, trains) for trains in ([False, True] if contest.inputs else [False])]
            print(title, *(f"{each.ratio:.2f}x" for each in races[title]), file=sys.stderr)
    figures = dict(suite.figures()) if hasattr(suite, "figures") and not arguments.only else {}
    results = {"hardware": f"{hardware}, torch {torch.__version__}", "races": races, "figures": figures}
    arguments.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
