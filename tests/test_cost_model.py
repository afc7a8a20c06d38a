"""The size of a step, and when a draft pays."""

import pytest

from tokenloom.engine.cost_model import StepCostModel


def trained(row_seconds, weights_seconds, **settings):
    model = StepCostModel(**settings)
    for _ in range(30):
        for rows in (64, 1):
            model.record(rows, max(weights_seconds, rows * row_seconds))
    return model


@pytest.mark.parametrize(("row_seconds", "budget"), [(0.001, 250), (0.1, 16), (1e-6, 2048)])
def test_a_step_takes_a_quarter_of_a_second_within_bounds(row_seconds, budget):
    assert trained(row_seconds, 0).token_budget == pytest.approx(budget, abs=1)


def test_a_backend_with_a_fixed_cost_gets_its_least_step():
    assert trained(0.1, 0, min_rows=128).token_budget == 128


def test_it_slows_down_faster_than_it_speeds_up():
    slower, faster = trained(0.001, 0), trained(0.004, 0)
    slower.record(64, 64 * 0.004)
    faster.record(64, 64 * 0.001)
    assert slower.token_budget == pytest.approx(faster.token_budget, abs=2) and slower.token_budget < 90


@pytest.mark.parametrize(("row_seconds", "budget"), [(0.001, 250), (0.005, 128), (0.02, 50)])
def test_while_only_prompts_are_read_a_step_may_take_a_second_to_be_efficient(row_seconds, budget):
    assert trained(row_seconds, 0).prompt_budget == pytest.approx(budget, abs=1)


def test_a_draft_costs_more_where_each_row_reads_weights_of_its_own():
    dense, experts = trained(0.001, 0.02), trained(0.001, 0.02)
    for rows in (1, 4, 2, 7) * 10:
        dense.record(rows, 0.02 + 0.0005 * rows)
        experts.record(rows, 0.01 + 0.01 * rows)
    assert dense.min_accept_prob(1) < 0.1 and 0.3 < experts.min_accept_prob(1) < 0.55


def test_drafts_pay_while_the_weights_set_the_pace():
    model = trained(0.001, 0.02)
    chances = [model.min_accept_prob(rows) for rows in (1, 8, 64)]
    assert chances[0] < 0.1 < chances[1] < 0.5 and chances[2] == 1
