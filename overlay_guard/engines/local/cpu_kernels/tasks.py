"""Distributes the tasks of consecutive operations among threads, without barriers.

An operation ends when its tasks are complete, whether or not every thread has reached it. A thread
that the operating system has descheduled therefore delays the others only if it holds a task. With
barriers, one busy process beside the engine makes a decoding step many times slower.

Every thread calls `claim_tasks` for the same operations in the same order:

    while claim_tasks(worker, task_count, max_claim):
        for task in range(worker.first, worker.end):
            ...
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from overlay_guard.engines.local.cpu_kernels.parallel import (
    create_record_dtype,
    get_thread_count,
    kernel,
)
from overlay_guard.engines.local.cpu_kernels.simd import define_intrinsic, emit_call, get_integers

COUNTER_WORDS = 32
"""The int64 zeros that the threads share: tasks claimed and, two cache lines on, tasks complete."""
_COMPLETED_INDEX = 16
_WORKER = create_record_dtype("counters scratch previous_task_count first end")
_SPIN_COUNT, _SLEEP_MICROSECONDS = 2000, 20
_COUNTER = types.CPointer(types.int64)


@define_intrinsic(numba.from_dtype(_WORKER), types.int64, types.int64)
def create_worker(builder: Any, counters: Any, scratch: Any) -> Any:
    """Return a thread's state, on the caller's stack, for the addresses of its memory."""
    fields = [counters, scratch, *[counters.type(0)] * 3]
    state = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, fields))
    return builder.bitcast(state, ir.ArrayType(ir.IntType(8), _WORKER.itemsize).as_pointer())


_load_atomically = define_intrinsic(types.int64, _COUNTER)(
    lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8, typ=ir.IntType(64))
)
_add_atomically = define_intrinsic(types.int64, _COUNTER, types.int64)(
    lambda builder, pointer, value: builder.atomic_rmw("add", pointer, value, "acq_rel")
)
_compare_and_swap = define_intrinsic(types.boolean, _COUNTER, types.int64, types.int64)(
    lambda builder, *operands: builder.extract_value(builder.cmpxchg(*operands, "seq_cst"), 1)
)
_sleep: Any = types.ExternalFunction("usleep", types.intc(types.intc))


@intrinsic  # type: ignore[untyped-decorator]
def _pause_processor(_: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> Any:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return types.void(), generate


@kernel
def claim_tasks(worker: Any, task_count: int, max_claim: int) -> bool:
    """Report the previous claim as complete, and claim the tasks `worker.first` to `worker.end`.

    Returns:
        False once all `task_count` tasks are complete, and their results are visible.
    """
    claimed = get_integers(worker.counters, 0)
    completed = get_integers(worker.counters, _COMPLETED_INDEX)
    if worker.end > worker.first:
        _add_atomically(completed, worker.end - worker.first)
    total = worker.previous_task_count + task_count
    start = _load_atomically(claimed)
    while start < total:
        # Claims shrink towards the end: long ones read memory faster, and short ones balance.
        size = min(max((total - start) // get_thread_count(), 1), max_claim)
        if _compare_and_swap(claimed, start, start + size):
            worker.first = start - worker.previous_task_count
            worker.end = worker.first + size
            return True
        start = _load_atomically(claimed)
    attempt_count = 0
    while _load_atomically(completed) < total:
        attempt_count += 1
        if attempt_count < _SPIN_COUNT:
            _pause_processor()
        else:  # An idle core can take over the thread that holds the last task.
            _sleep(_SLEEP_MICROSECONDS)
    worker.previous_task_count, worker.first, worker.end = total, 0, 0
    return False
