"""Build the distributions, then run the README's example from the wheel and from a git URL, with no compiler."""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import version
from os import environ
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main():
    example = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT], check=True)
        (wheel,) = folder.glob("*-py3-none-any.whl")  # Built from the sdist, which it thereby checks.
        contents = zipfile.ZipFile(wheel).namelist()
        assert "pointgraph/py.typed" in contents and any(path.endswith("licenses/LICENSE") for path in contents)

        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        programs = folder / "env/bin"
        (programs / "git").symlink_to(shutil.which("git"))
        without_compiler = environ | {"PATH": str(programs), "CC": "false", "CXX": "false", "PYTHONPATH": ""}

        def python(*arguments):
            subprocess.run([programs / "python", *arguments], cwd=folder, env=without_compiler, check=True)

        python("-m", "pip", "install", "--quiet", f"torch=={version('torch').split('+')[0]}")
        for source in wheel, f"git+{ROOT.as_uri()}":
            python("-m", "pip", "install", "--quiet", source)
            python("-c", example)
            python("-m", "pip", "uninstall", "--quiet", "--yes", "pointgraph")
    print("The README's example runs from the wheel and from git.")


if __name__ == "__main__":
    main()
