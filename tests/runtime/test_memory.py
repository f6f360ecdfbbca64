"""Loading code, large tables and kept memory never end the process, and nothing grows for good."""

import gc
import sys
import threading
import traceback

import llvmlite.binding as llvm
import numpy as np
import pytest
from processes import run

import fusetrace as ft
from fusetrace.runtime import loader

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads or limits memory as Linux does")


def test_many_compilations_beside_three_gigabytes():
    script = """
    held = np.zeros(3 * 2**27)
    f = ft.jit(lambda x: np.exp(x).sum())
    print(all(f(np.zeros(n)) == n for n in range(1, 401)))
    """
    assert run(script, PYTHONWARNINGS="ignore") == "True"


@on_linux
def test_code_loads_when_the_free_pages_lie_far_apart():
    """The system fills the highest gap that fits, so each mapping of one page lands 3 GB from the one before."""
    script = """
    import ctypes, mmap
    f = ft.jit(lambda x: np.exp(x).sum())
    f(np.zeros(1))
    libc, page, gap = ctypes.CDLL(None), mmap.PAGESIZE, 3 * 2**30
    libc.mmap.restype, libc.mmap.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 6
    libc.munmap.argtypes = [ctypes.c_size_t] * 2
    reserve = lambda size: libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 2**64 - 1, 0)
    start = reserve(40 * gap)
    while reserve(page) > start:
        pass
    for n in range(1, 40):
        libc.munmap(start + n * gap, page)
    print([int(f(np.zeros(n))) for n in (20, 30, 40)])
    """
    assert run(script) == "[20, 30, 40]"


def test_a_linker_dies_with_the_functions_that_it_loaded():
    """A linker keeps some memory of everything that it has loaded."""

    def linkers():
        gc.collect()
        return [x for x in gc.get_objects() if type(x) is llvm.LLJIT]

    def compile_and_drop():
        return [ft.jit(lambda x: -x)(1.0) for _ in range(40)]

    compile_and_drop()
    before = len(linkers())
    kept = ft.jit(lambda x: x + 1)
    assert kept(1.0) == 2.0
    first = loader._linker.cache_info().misses
    compile_and_drop()
    assert loader._linker.cache_info().misses >= first + 2
    assert len(linkers()) <= before + 1
    assert kept(2.0) == 3.0


def test_a_huge_table_of_guards_needs_no_stack():
    table, results = {n: n for n in range(40_000)}, []
    f = ft.jit(lambda x: x * sum(table.values()))
    f(1.0)
    usual = threading.stack_size(2**18)
    try:
        thread = threading.Thread(target=lambda: results.append(f(2.0)))
        thread.start()
        thread.join()
    finally:
        threading.stack_size(usual)
    assert results == [2.0 * sum(range(40_000))]
    assert f.cache_info().traces == 1


MEGABYTES_IN_USE = """
import resource
def megabytes(field):
    return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize() // 10**6
def result_of(size):
    return ft.jit(lambda x: np.broadcast_to(x, (size * 10**6 // 8,)) + 1)
"""


@on_linux
@pytest.mark.parametrize(("first", "second", "headroom"), [(450, 290, 700), (300, 150, 400)])
def test_kept_memory_is_given_back_before_an_allocation_fails(first, second, headroom):
    script = f"""
large, small = result_of({first}), result_of({second})
large(1.0), result_of(1)(1.0)
limit = (megabytes(0) - {first} + {headroom}) * 10**6
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(small(1.0)[-1])
"""
    assert run(MEGABYTES_IN_USE + script) == "2.0"


@on_linux
def test_kept_memory_makes_room_for_a_large_result():
    script = """
result_of(1)(1.0)
start = megabytes(1)
result_of(450)(1.0)
result = result_of(290)(1.0)
print(megabytes(1) - start)
"""
    assert 280 < int(run(MEGABYTES_IN_USE + script)) < 400


def test_an_error_from_lapack_holds_no_view_of_a_programs_memory():
    with pytest.raises(np.linalg.LinAlgError) as raised:
        ft.jit(lambda a: np.linalg.solve(a * 0, a))(np.eye(9))
    error, held = raised.value, []
    while error:
        held += [x for frame, _ in traceback.walk_tb(error.__traceback__) for x in frame.f_locals.values()]
        error = error.__context__
    held += [item for x in held if isinstance(x, list | tuple) for item in x]
    assert not [x for x in held if isinstance(x, np.ndarray) and not isinstance(x.base, np.ndarray | None)]
