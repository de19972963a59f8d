"""Workers, threads, a shared cache, interrupts and long runs."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Compose

import pointgraph as pg
from pointgraph import transforms
from pointgraph.functional import attention
from tests import cases
from tests.reference import DIM, close, gradients, ragged

ROOT = Path(__file__).parents[2]
FIRST_CALL = """
import sys, torch, pointgraph as pg
from tests import reference
dtype = getattr(torch, sys.argv[1])
x, pos, _ = reference.ragged([50], dtype=dtype)
block = pg.TransformerBlock(16, 2, neighborhood=pg.KNN(4)).to(dtype)
expected = reference.block(block, x, reference.nearest(pos, pos, 4, loop=True).flip(0))
reference.same_with_gradients(block(x, pos=pos), expected, list(block.parameters()), tolerance=1e-4)
"""


@pytest.fixture(autouse=True)
def cpu_only(device):
    if device.type != "cpu":
        pytest.skip("about the CPU kernels")


def start(script, *arguments, cwd=ROOT, **environment):
    command, environment = [sys.executable, "-c", script, *arguments], os.environ | environment
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0
    return output


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        pos = torch.rand(20_000, 3, generator=torch.Generator().manual_seed(index))
        steps = (
            transforms.VoxelSubsample(0.01),
            transforms.SpatialSort(),
            transforms.RadiusGraph(0.02),
            transforms.KNNGraph(4),
        )
        return Compose(list(steps))(Data(pos=pos))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_build_graphs_after_the_parent_ran_a_layer(method):
    x, pos, _ = ragged([20_000])
    cases.block(neighborhood=pg.KNN(8))(x, pos=pos).sum().backward()
    loader = DataLoader(Scans(), num_workers=2, multiprocessing_context=method, timeout=120)
    for batch, index in zip(loader, range(4), strict=True):
        assert batch.edge_index.equal(Scans()[index].edge_index)


class Features(Scans):
    def __getitem__(self, index):
        return pg.knn_graph(torch.randn(1000, 64, generator=torch.Generator().manual_seed(index)), 8)


def test_forked_workers_search_features_after_the_parent_did():
    expected = [Features()[index] for index in range(4)]
    loader = torch.utils.data.DataLoader(Features(), None, num_workers=2, multiprocessing_context="fork", timeout=120)
    assert torch.stack(list(loader)).equal(torch.stack(expected))


@pytest.mark.parametrize("name", ["block-knn", "block-window", "encoder-prepared", "decoder-ragged", "unet-ragged"])
def test_four_threads_call_one_layer(name):
    case = cases.make(name, size=3000)

    def run(factor):
        x = (case.x * factor).detach().requires_grad_()
        return torch.stack([out := case(x=x), *gradients(out, [x])])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(1, 9)))
    for factor, result in enumerate(results, 1):
        close(result, run(factor), 1e-6)


def test_kernels_do_not_depend_on_the_thread_count():
    x, pos, batch = ragged([30_000, 700, 20], shuffle=True)
    heads, runs, before = [x.view(-1, 2, 8).requires_grad_()] * 3, [], torch.get_num_threads()
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            outs = [attention(*heads, kind(pos, batch)) for kind in (pg.KNN(16), pg.Window(600))]
            runs.append([*outs, *(gradients(out, heads[:1])[0] for out in outs), pg.fps(pos, batch, 0.1, False)])
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, runs[0], run)) for run in runs)


@pytest.mark.slow
def test_processes_fill_an_empty_cache_at_once(tmp_path):
    def cache():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    def run_together():
        for process in [
            start(FIRST_CALL, dtype, NUMBA_CACHE_DIR=str(tmp_path)) for dtype in ("float32", "float64") * 2
        ]:
            finish(process)

    run_together()
    filled = cache()
    run_together()
    assert filled and cache() == filled


@pytest.mark.slow
def test_nowhere_to_write_the_cache(tmp_path):
    for folder in "pointgraph", "tests":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for package in tmp_path.glob("pointgraph/kernels/cpu/**/__init__.py"):
        (blocker := package.with_name("__pycache__")).touch()  # A file in the folder's place stops even the superuser.
    finish(
        start(
            FIRST_CALL,
            "float32",
            cwd=tmp_path,
            **dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker)),
        )
    )
    assert not list(tmp_path.rglob("*.nbc"))


def test_import_loads_no_kernels():
    prefixes = "pointgraph.kernels.cpu.", "pointgraph.kernels.cuda.", "matplotlib"
    script = f"import sys, pointgraph; print([name for name in sys.modules if name.startswith({prefixes})])"
    assert finish(start(script)).strip() == "[]"


@pytest.mark.slow
def test_ctrl_c_leaves_the_process_usable():
    process = start("""
import signal, threading, torch, pointgraph as pg
signal.signal(signal.SIGINT, signal.default_int_handler)
small, large = torch.randn(3000, 2, 8), torch.randn(1_000_000, 2, 8)
expected = pg.functional.attention(small, small, small, None)
try:
    threading.Timer(1, print, ["running"], {"flush": True}).start()
    pg.functional.attention(large, large, large, None)
except KeyboardInterrupt:
    print(pg.functional.attention(small, small, small, None).equal(expected))
""")
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert finish(process) == "True\n"


@pytest.mark.slow
def test_ten_thousand_steps_leave_memory_flat():
    blocks = [cases.block(neighborhood=kind, pos_encoding="rope") for kind in (pg.KNN(8), pg.Window(16), None)]
    used = []
    for step in range(10_000):
        size = int(torch.randint(1, 9000 if step % 60 < 2 and step % 3 < 2 else 200, ()))
        blocks[step % 3](torch.randn(size, DIM), pos=torch.rand(size, 3)).sum().backward()
        if step % 100 == 99:
            used.append(psutil.Process().memory_info().rss)
    assert min(used[-20:]) - max(used[20:40]) < 16 * 2**20


WITH_WARNINGS = (
    """
import sys, warnings
warnings.simplefilter("always")
def show(message, *_):
    if "pointgraph:" in str(message):
        print(message)
warnings.showwarning = show
{}
"""
    + FIRST_CALL
    + "pg.fps(pos), pg.PointUNet(16, 3, 0.1, (16, 16))(x, pos), block(x, pg.Global()(pos))"
)
SURROUNDINGS = {
    "sys.modules['numba'] = None": "numba",
    "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'": "NUMBA_DISABLE_JIT",
    "import numba.core.callconv as internals; del internals.Status": "Status",
    "import torch, torch_geometric; torch._C.__file__ = '/absent.so'": "threads",
    "import os; os.environ['POINTGRAPH_DISABLE_KERNELS'] = '1'; sys.modules['numba'] = None": None,
    "import torch, torch_geometric; torch.__file__ = '/absent/__init__.py'": None,
}


@pytest.mark.slow
@pytest.mark.parametrize(("change", "cause"), SURROUNDINGS.items())
def test_the_job_goes_on_with_one_warning(change, cause):
    warnings = finish(start(WITH_WARNINGS.format(change), "float32")).splitlines()
    assert [cause in warning for warning in warnings] == ([] if cause is None else [True])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_damaged_kernel_cache_heals(tmp_path, suffix):
    script = WITH_WARNINGS.partition("{}")[0] + "import torch, pointgraph as pg; pg.Graph(torch.zeros(2, 1).long(), 1)"
    finish(start(script, NUMBA_CACHE_DIR=str(tmp_path)))
    for file in tmp_path.rglob(f"*.{suffix}"):
        file.write_bytes(file.read_bytes()[:40])
    assert [finish(start(script, NUMBA_CACHE_DIR=str(tmp_path))).count("cache is unusable") for _ in range(2)] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["import pointgraph", ""])
def test_a_fork_before_the_first_kernel(imports):
    finish(
        start(f"""
import multiprocessing, torch
{imports}
torch.set_num_threads(2), torch.rand(2_000_000).sum()
def search():
    import pointgraph
    pointgraph.knn_graph(torch.rand(4000, 3), 16)
child = multiprocessing.get_context("fork").Process(target=search)
child.start(), child.join(120), child.kill()
assert child.exitcode == 0
""")
    )


@pytest.mark.slow
def test_compiling_before_any_kernel_has_loaded():
    compiles = "torch.compile(pg.TransformerBlock(16, 2), fullgraph=True, backend='eager')(torch.randn(2, 9, 16))"
    finish(start(f"import torch, pointgraph as pg; {compiles}"))
