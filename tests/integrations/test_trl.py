"""TRL's own trainers under the Transformers callback. The cases are in trl_cases.py."""

from functools import partial

import pytest

from tests.integrations.cases import assert_passed, only_our_warnings, run_cases
from tests.integrations.huggingface import forget_accelerator
from tests.ranks import run_ranks

pytestmark = [only_our_warnings, pytest.mark.timeout(600)]

CHECKS = ("like_float64", "measuring_changes_nothing", "tracking", "skipping_and_keeping")
CASES = [f"{check}-{kind}" for check in CHECKS for kind in ("sft", "dpo", "grpo")]


def _case(name):
    from tests.integrations import trl_cases

    check, kind = name.split("-")
    return partial(getattr(trl_cases, check), kind)


@pytest.fixture
def trl_cases():
    from tests.integrations import trl_cases

    yield trl_cases
    forget_accelerator()


@pytest.mark.usefixtures("trl_cases")
@pytest.mark.parametrize("name", CASES)
def test_in_one_process(name, tmp_path):
    _case(name)(tmp_path)


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_with_an_adapter_for_a_reference(trl_cases, kind, tmp_path):
    trl_cases.like_float64(kind, tmp_path, lora=True)


def test_dropout_that_dpo_disables_is_no_finding(trl_cases, tmp_path):
    trl_cases.dropout_that_dpo_disables(tmp_path)


@pytest.mark.parametrize("kl_weight", [0, 0.04])
def test_idle_steps_in_grpo_are_notes(trl_cases, kl_weight, tmp_path):
    trl_cases.idle_steps(kl_weight, tmp_path)


def _run(rank, folder):
    return run_cases(rank, {name: _case(name) for name in CASES}, folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(2, _run, tmp_path_factory.mktemp("trl"), seconds=560)


@pytest.mark.parametrize("name", CASES)
def test_under_ddp(results, name):
    assert_passed(results, name)
