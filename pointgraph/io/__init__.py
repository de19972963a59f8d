"""LAS and LAZ files. This module needs the `io` extra."""

try:
    from pointgraph.io.errors import ScanError
    from pointgraph.io.reading import read_las
    from pointgraph.io.writing import check_writable, write_labels
except ModuleNotFoundError as error:
    raise ImportError(f"pointgraph.io needs {error.name}: run `pip install 'pointgraph[io]'`") from error

__all__ = ["ScanError", "check_writable", "read_las", "write_labels"]
