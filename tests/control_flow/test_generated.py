"""Random programs with control flow give Python's results, exceptions and derivatives."""

import pytest
import random_control_flow


@pytest.mark.parametrize("first", range(0, 100, 10))
def test_ten_programs(first):
    verdicts = [random_control_flow.run(seed) for seed in range(first, first + 10)]
    assert set(verdicts) == {"agrees"}
