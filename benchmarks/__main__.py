"""Time the library beside its peers, and print the ratios, worst first."""

import argparse
import sys
from importlib import import_module

import torch

from benchmarks import report

SUITES = ["lidar", "graphs", "clouds", "geometry", "limits"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {[*SUITES, 'accelerator']}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="run the rows whose name ends in one")
    parser.add_argument("--write", action="store_true", help="replace these suites' tables in docs/performance.md")
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        torch.set_default_device(arguments.device)
    hardware = torch.cuda.get_device_name() if arguments.device != "cpu" else f"{torch.get_num_threads()} CPU threads"
    for name in arguments.suites:
        suite, rows, tables = import_module(f"benchmarks.{name}"), [], [f"{hardware}, torch {torch.__version__}."]
        for title, make in getattr(suite, "CONTESTS", {}).items():
            if title.endswith(tuple(arguments.only)):
                torch.manual_seed(0)
                rows.append(report.measure(title, make()))
                print(rows[-1].text, file=sys.stderr)
        if rows:
            tables.append("\n".join([report.HEADER, *(row.text for row in sorted(rows))]))
        if hasattr(suite, "figures"):
            tables.append(
                "\n".join(["| What | Measured |\n|---|---|", *(f"| {a} | {b} |" for a, b in suite.figures())])
            )
        print(f"\n## {name}", *tables, sep="\n\n", flush=True)
        if arguments.write:
            report.write(name, "\n\n".join(tables))


if __name__ == "__main__":
    main()
