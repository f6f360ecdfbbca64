"""A case for a pass: a small function, and a claim about its plan that fails when the pass is knocked out."""

from collections.abc import Callable
from typing import NamedTuple

from oracle import normal
from plans import AVX2, Plan, knock_out

from fusetrace.codegen.cpu import schedule as cpu
from fusetrace.codegen.cuda import schedule as cuda
from fusetrace.codegen.target import Target


class Case(NamedTuple):
    claim: Callable[[Plan], bool]
    the_pass: Callable | str  # a function, or a name in the `PASSES` of the target's schedule
    stand_in: Callable
    function: Callable
    shapes: tuple
    target: Target

    @property
    def arguments(self):
        return [normal(*shape, seed=n) for n, shape in enumerate(self.shapes)]

    def knock_out(self, monkeypatch):
        if isinstance(self.the_pass, str):
            passes = (cuda if self.target.is_gpu else cpu).PASSES
            assert self.the_pass in passes
            monkeypatch.setitem(passes, self.the_pass, self.stand_in)
        else:
            knock_out(monkeypatch, self.the_pass, self.stand_in)

    def holds(self):
        return self.claim(Plan(self.function, *self.arguments, target=self.target))


CASES: list[Case] = []


def identity(code, *_, **__):
    return code


def returning(value):
    return lambda *_, **__: value


def shows(the_pass, function, *shapes, without=identity, target=AVX2):
    """Adds a case for `function` on float64 arrays. `without` is what the pass would be if it did nothing."""

    def add(claim):
        CASES.append(Case(claim, the_pass, without, function, shapes, target))
        return claim

    return add
