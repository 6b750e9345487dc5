"""Megatron-Core's GPTModel, schedules and optimizers on four ranks. The checks are in megatron_cases.py."""

import pytest

from tests.ranks import run_ranks


def _run_cases(rank):
    pytest.register_assert_rewrite("tests.integrations.megatron_cases")
    from tests.integrations.megatron_cases import CASES  # It patches torch, so only the ranks import it.

    results = {}
    for name, (check, *arguments) in CASES.items():
        try:
            results[name] = check(*arguments)
        except BaseException as error:
            raise AssertionError(f"The case {name} failed") from error
    return results


def test_every_case():
    """With `-s` it prints each set-up's largest errors, which docs/megatron.md quotes."""
    first, *others = run_ranks(4, _run_cases, seconds=600)
    assert all(other == first for other in others)
    for name, errors in first.items():
        if errors:
            print(f"{name:40}{errors[0]:10.1e}{errors[1]:10.1e}")
