"""Keeping `make test` short."""

import pytest


def slow_except(cases, *quick):
    """The cases as parameters. `make test` runs the quick ones, and `make test-extras` the others."""
    assert set(quick) <= set(cases), "a quick case has been renamed or removed"
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
