"""Run work on torch's own threads.

A second pool would fight torch's spinning workers for the cores, and Numba's `parallel=True` kills forked processes.
Torch's stable C interface lends its pool, which also makes kernels follow `torch.set_num_threads`.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import Status, errcode_t, excinfo_ptr_t
from numba.extending import intrinsic

from pointgraph import kernels
from pointgraph.runtime.checks import warn_once

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_Pool = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Worker, ctypes.c_void_p)


def _find_pool() -> int:
    try:  # Windows finds a loaded library by its name. Elsewhere, a lookup also searches what a library depends on.
        library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
        return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        warn_once("threads", "torch's threads are out of reach, so CPU kernels run on one", error)
        return 0


POOL = _find_pool()
"""The address of `torch_parallel_for`, which `share_out` takes, or 0."""

_I64 = ir.IntType(64)
_WORKER_TYPE = ir.FunctionType(ir.VoidType(), [_I64, _I64, cgutils.voidptr_t])
_POOL_TYPE = ir.FunctionType(ir.IntType(32), [_I64, _I64, _I64, _WORKER_TYPE.as_pointer(), cgutils.voidptr_t])
_STATUS_TYPE = ir.LiteralStructType(
    [{"code": errcode_t, "excinfoptr": excinfo_ptr_t}.get(field, cgutils.bool_t) for field in Status._fields]
)

Item = TypeVar("Item")


def _one() -> int:
    return 1


available: Callable[[], int] = torch.get_num_threads if POOL and kernels.has_thread_pool else _one
"""Threads that may be used."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(available=_one))


def count_tasks(work: int, least: int, usual: int) -> int:
    """How many tasks to cut `work` into: equally many for each thread, unless they would be smaller than `least`."""
    count = available()
    return min(count * max(work // (usual * count), 1), work // least + 1)


def map_on_threads(function: Callable[[Item], Any], items: list[Item]) -> list[Any]:
    """`function` of each item, for Python code that spends its time outside the interpreter's lock."""
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []

    def work(start: int, stop: int, *_: object) -> None:
        try:
            results[start:stop] = map(function, items[start:stop])
        except BaseException as error:  # Nothing, not even Ctrl-C, can propagate through the C frames above.
            errors.append(error)

    if min(available(), len(items)) > 1:
        _Pool(POOL)(0, len(items), 1, _Worker(work), None)
    else:
        work(0, len(items))
    if errors:
        raise errors[0]
    return results


def share_out(pool: int, threads: int, kernel: int, start: int, stop: int, grain: int, arguments: Any) -> None:
    """Call the machine code at `kernel` on each range of `grain` items, with no Python in between.

    Each thread starts on the share that torch would give it, which is likely still in its cache, and then helps the
    others. This is itself compiled, once for each type of `arguments`.
    """
    _run_workers(pool, (threads, kernel, start, stop, grain), arguments)


@intrinsic
def _run_workers(_: Any, pool: Any, plan: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        threads = builder.extract_value(values[1], 0)
        taken = builder.alloca(_I64, threads)  # Tasks that have left each share.
        cgutils.memset(builder, taken, builder.mul(threads, _I64(8)), 0)
        failure = cgutils.alloca_once(builder, _STATUS_TYPE, zfill=True)
        job = cgutils.alloca_once_value(builder, cgutils.pack_struct(builder, [*values[1:], taken, failure]))
        worker = _define_worker(context, builder.module, job.type, arguments)
        run = builder.inttoptr(values[0], _POOL_TYPE.as_pointer())
        builder.call(run, [_I64(0), threads, _I64(1), worker, builder.bitcast(job, cgutils.voidptr_t)])
        status = Status(*cgutils.unpack_tuple(builder, builder.load(failure)))
        with builder.if_then(status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(pool, plan, arguments), emit


def _define_worker(context: Any, module: Any, job_type: Any, arguments: Any) -> Any:
    """The C function that each thread runs."""
    worker = ir.Function(module, _WORKER_TYPE, module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    plan, values, taken, failure = cgutils.unpack_tuple(
        builder, builder.load(builder.bitcast(worker.args[2], job_type))
    )
    threads, address, start, stop, grain = cgutils.unpack_tuple(builder, plan)
    kinds = [types.int64, types.int64, *arguments]
    kernel = builder.inttoptr(address, context.call_conv.get_function_type(types.none, kinds).as_pointer())
    tasks = builder.sdiv(builder.add(builder.sub(stop, start), builder.sub(grain, _I64(1))), grain)
    with cgutils.for_range(builder, threads) as turn:
        share = builder.srem(builder.add(worker.args[0], turn.index), threads)
        first, last = (builder.sdiv(builder.mul(tasks, builder.add(share, _I64(side))), threads) for side in (0, 1))
        with cgutils.for_range(builder, tasks) as attempt:
            task = builder.add(first, builder.atomic_rmw("add", builder.gep(taken, [share]), _I64(1), "monotonic"))
            with builder.if_then(builder.icmp_signed(">=", task, last)):
                attempt.do_break()
            low = builder.add(start, builder.mul(task, grain))
            high = builder.add(low, grain)
            span = low, builder.select(builder.icmp_signed("<", high, stop), high, stop)
            status, _ = context.call_conv.call_function(
                builder, kernel, types.none, kinds, [*span, *cgutils.unpack_tuple(builder, values)]
            )
            with builder.if_then(status.is_error):
                builder.store(cgutils.pack_struct(builder, status), failure)
    builder.ret_void()
    return worker
