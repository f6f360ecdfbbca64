"""Transforms must behave alike with and without `jit`."""

import pytest

import fusetrace as ft


@pytest.fixture(params=["plain", "jit"])
def run(request):
    """`run(f, *args)` calls `f`, under `jit` or not."""
    return lambda f, *args: (ft.jit(f) if request.param == "jit" else f)(*args)
