"""`ft.tree`."""

import dataclasses

import numpy as np
import pytest

import fusetrace as ft


@dataclasses.dataclass(frozen=True)
class Layer:
    w: np.ndarray
    rate: float = 0.5


class Scaled:
    def __init__(self, value, unit):
        self.value, self.unit = value, unit


ft.tree.register(Scaled, lambda s: ([s.value], s.unit), lambda unit, children: Scaled(*children, unit))


def test_leaves_paths_and_the_way_back():
    tree = {"z": [Layer(w := np.ones(2)), None], "a": (1, 2.0)}
    leaves, structure = ft.tree.flatten(tree)
    assert leaves[0] is w and leaves[1:] == [1, 2.0]
    assert ft.tree.paths(tree) == ["z.0.w", "a.0", "a.1"]
    assert ft.tree.unflatten(structure, "xyz") == {"z": [Layer("x"), None], "a": ("y", "z")}
    with pytest.raises(ValueError, match="takes 3 leaves, but got 2"):
        ft.tree.unflatten(structure, "xy")


def test_static_attributes_are_part_of_the_structure():
    structures = [ft.tree.flatten(Layer(np.ones(1), rate))[1] for rate in (1.0, 1.0, 1)]
    assert structures[0] == structures[1] != structures[2]


def test_map_matches_dicts_by_key_and_names_a_mismatch():
    assert ft.tree.map(lambda x, y: x - y, {"a": 1, "b": 2}, {"b": 10, "a": 20}) == {"a": -19, "b": -8}
    with pytest.raises(ValueError, match=r"\['a'\] should be like list"):
        ft.tree.map(min, {"a": [1, 2]}, {"a": [1]})


def test_a_registered_class_goes_through_jit():
    f = ft.jit(lambda s: Scaled(s.value * 2, s.unit + "!"))
    results = [f(Scaled(value, unit)) for value, unit in [(1.0, "m"), (2.0, "m"), (2.0, "s")]]
    assert [(s.value, s.unit) for s in results] == [(2, "m!"), (4, "m!"), (4, "s!")]
    assert f.cache_info().traces == 2


def test_a_cycle_is_an_error():
    (loop := []).append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        ft.tree.leaves(loop)
