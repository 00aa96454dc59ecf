"""Compiles kernels, and runs them on torch's OpenMP threads.

Numba's own threading layers are not used: one aborts in a forked child, one aborts when two
threads call it, and any second thread pool competes with torch's spinning threads.
"""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
import torch
from llvmlite import binding
from numba import types
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from overlay_guard.engines.local.kv_cache import BLOCK_SIZE

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_REQUIRED_FEATURES = {"+avx2", "+fma", "+f16c"}
_CACHE_LINE_BYTES = 64

get_thread_index: Any = types.ExternalFunction("omp_get_thread_num", types.intc())
get_thread_count: Any = types.ExternalFunction("omp_get_num_threads", types.intc())


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark `function` as callable from compiled code, and only from there."""
    compile_lazily = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(Function, compile_lazily(function))


@kernel
def split_range(count: int) -> tuple[int, int]:
    """Return the start and end of the calling thread's share of `range(count)`."""
    index, thread_count = get_thread_index(), get_thread_count()
    return count * index // thread_count, count * (index + 1) // thread_count


@cache
def load_openmp() -> ctypes.CDLL | None:
    """Return a handle to torch's OpenMP runtime, or `None` if it lacks the GNU interface."""
    try:
        library = ctypes.CDLL(torch._C.__file__)  # A lookup also searches its dependencies.
        for name in _OPENMP_FUNCTIONS:
            binding.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    except (AttributeError, OSError):
        return None
    library.GOMP_parallel.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 2]
    library.GOMP_parallel.restype = None
    return library


def create_record_dtype(integers: str, floats: str = "", **records: Any) -> np.dtype[np.void]:
    """Return a struct with the named int64 (also for addresses), float32 and nested fields."""
    fields = [(name, np.int64) for name in integers.split()]
    return np.dtype([*fields, *records.items(), *((n, np.float32) for n in floats.split())], True)


def create_record(dtype: np.dtype[np.void], **fields: Any) -> NDArray[np.void]:
    """Return a 0-dimensional array of `dtype`. Fields that are not given are 0."""
    record = np.zeros((), dtype)
    for name, value in fields.items():
        record[name] = value
    return record


def allocate_aligned(count: int, dtype: type[np.generic]) -> NDArray[Any]:
    """Return `count` zeros that start at a cache line. NumPy requests huge pages from 4 MB."""
    size = count * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][:size].view(dtype)


def compile_parallel(
    function: Callable[[Any], None], dtype: np.dtype[np.void]
) -> Callable[[NDArray[np.void], int], None]:
    """Compile `function`, or load it from Numba's disk cache.

    Args:
        function: Takes a record. Its `__qualname__` is extended with a digest.
        dtype: The type of the record.

    Returns:
        A function of a record and a maximum thread count, which releases the GIL.

    Raises:
        RuntimeError: If Numba's target lacks an instruction set, which it would emulate slowly.
    """
    library = load_openmp()
    assert library is not None
    _, cpu_name, features = target = cpu_target.target_context.codegen().magic_tuple()
    if not _REQUIRED_FEATURES.issubset(features.split(",")):
        raise RuntimeError(
            f"Numba compiles for the CPU {cpu_name!r} without AVX2, FMA or F16C. Unset "
            "NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, and set NUMBA_ENABLE_AVX=1."
        )
    # Numba's cache key omits called kernels, and an interrupted write leaves a new index with old
    # machine code. It names the files after the function, so each build gets its own.
    function.__qualname__ += f"_{_compute_build_digest(target)}"
    signature = types.void(numba.from_dtype(dtype))
    try:
        compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except Exception:  # No cache directory is writable, or a cache file is damaged.
        compiled = numba.cfunc(signature, **_OPTIONS)(function)
    return lambda record, thread_count: library.GOMP_parallel(
        compiled.address, record.ctypes.data, thread_count, 0
    )


def _compute_build_digest(target: object) -> str:
    """Return a digest of everything that determines the kernels' machine code for `target`."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    inputs = (sources, BLOCK_SIZE, numba.__version__, target)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
