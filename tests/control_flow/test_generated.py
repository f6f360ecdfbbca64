"""Random programs with control flow give Python's results, exceptions and derivatives."""

import pytest
import random_control_flow
import random_row_loops


@pytest.mark.parametrize("first", range(0, 100, 10))
def test_ten_programs(first):
    verdicts = [random_control_flow.run(seed) for seed in range(first, first + 10)]
    assert set(verdicts) == {"agrees"}


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_ten_loops_over_rows(first):
    assert [random_row_loops.run(seed) for seed in range(first, first + 10)] == ["agrees"] * 10
