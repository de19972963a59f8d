"""Time the library beside its peers, natively and with AVX2 alone, and print the ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report, settings

SUITES = ["graphs", "extensions", "clouds", "models", "volt", "convolution", "geometry", "scans", "lidar", "limits"]


def measure(suite: str, device: str, only: list[str], environment: dict[str, str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "results.json")
        command = [sys.executable, "-m", "benchmarks.measure", suite, device, out, *only]
        subprocess.run(command, env=environment, check=True)
        return json.loads(out.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {[*SUITES, 'accelerator']}")
    parser.add_argument("--device", default="cpu")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", default=[], metavar="TEXT", help="run the rows whose name holds one")
    choice.add_argument("--write", action="store_true", help="replace these suites' tables, and the README's")
    arguments = parser.parse_args()
    environments = settings.environments() if arguments.device == "cpu" else {"native": dict(os.environ)}
    for suite in arguments.suites:
        results = {name: measure(suite, arguments.device, arguments.only, each) for name, each in environments.items()}
        text = report.tables(results)
        print(f"\n## {suite}\n\n{text}", flush=True)
        if arguments.write:
            report.write(suite, text)


if __name__ == "__main__":
    main()
