"""Every test verifies the IR after each pass, and has a disk cache that the user's never sees."""

import dataclasses
import os
import signal

import hypothesis
import llvmlite.binding as llvm
import pytest
from system_tools import require

from fusetrace.codegen import target
from fusetrace.ir.passes import hooks

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    os.environ["FUSETRACE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    for name in (
        "FUSETRACE_DUMP",
        "FUSETRACE_DISABLE_JIT",
        "FUSETRACE_DEBUG_NANS",
        "FUSETRACE_PERF_MAP",
        "FUSETRACE_NUM_THREADS",
    ):
        os.environ.pop(name, None)
    hooks.verify_passes = True
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts out ignoring Ctrl-C


def _target_of_width(bits):
    """A CPU with this vector width. Without AVX-512, LLVM runs 512-bit vectors as pairs of narrower ones."""
    host = target.host()
    if host.is_x86 and (bits == 128 or (bits == 512 and llvm.get_host_cpu_features().get("avx512vl"))):
        return target.x86_level(2 if bits == 128 else 4)
    return dataclasses.replace(host, vector_bytes=bits // 8, vector_registers=32 if bits == 512 else 16)


@pytest.fixture(params=[128, 256, 512], ids=lambda bits: f"{bits}-bit")
def every_width(request, monkeypatch):
    """Runs a test for each vector width. On x86-64 the narrowest has no FMA."""
    chosen = _target_of_width(request.param)
    monkeypatch.setattr("fusetrace.codegen.pipeline.host", lambda: chosen)
    return chosen
