"""Hugging Face's Trainer and Accelerate, in one process and on two ranks."""

import math
import subprocess
import sys
import warnings

import pytest
import torch

import gradmeter
from gradmeter import clip, skip
from gradmeter._versions import release
from tests.integrations import cases
from tests.integrations.cases import assert_like_oracle, load
from tests.integrations.huggingface import (
    forget_accelerator,
    make_callback,
    make_trainer,
    oracle,
    tiny_gpt2,
)
from tests.integrations.huggingface_cases import ACCELERATE, TRAINER, make_model
from tests.ranks import run_ranks
from tests.support import close
from tests.versions import is_older

pytestmark = [cases.only_our_warnings, pytest.mark.timeout(1000)]


def _retied(folder):
    """Loading ties the head to the embedding after both are sharded, so no one hook sees its gradient."""
    callback = make_callback(track=gradmeter.track.Noise(2))
    with pytest.warns(UserWarning, match=r"leaves out 1 parameters, such as transformer\.wte"):
        make_trainer(folder, model := make_model("loaded-tied", folder), [callback], max_steps=1).train()
    assert_like_oracle(folder / "gradmeter", model, oracle(tiny_gpt2(), 1))


ALONE = cases.on_layouts(TRAINER, "plain", "lora") | cases.on_layouts(ACCELERATE, "plain")
SPREAD = cases.on_layouts(TRAINER, "ddp", "lora") | cases.on_layouts(ACCELERATE, "ddp")
if not is_older("accelerate", "1.16"):  # Its FSDP plugin used to insist on a GPU.
    SPREAD |= cases.on_layouts(TRAINER, "fsdp2")
# The Trainer itself can't resume a model that was sharded as it was loaded.
LOADED = cases.on_layouts(TRAINER[:-1], "loaded") | {"retied": _retied}
SHARDS_AT_LOADING = release("transformers") >= (5, 20)


@pytest.mark.parametrize("name", ALONE)
def test_one_process(name, tmp_path):
    ALONE[name](tmp_path)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    chosen = SPREAD | LOADED if SHARDS_AT_LOADING else SPREAD
    return run_ranks(2, cases.run_cases, chosen, tmp_path_factory.mktemp("transformers"), seconds=900)


@pytest.mark.parametrize("name", SPREAD)
def test_two_ranks(ranks, name):
    cases.assert_passed(ranks, name)


@pytest.mark.skipif(not SHARDS_AT_LOADING, reason="This Transformers has no DistributedConfig(fsdp_size=)")
@pytest.mark.parametrize("name", LOADED)
def test_a_model_that_is_sharded_as_it_is_loaded(ranks, name):
    cases.assert_passed(ranks, name)


@pytest.mark.parametrize(("own", "given", "limit"), [(0.01, 0.4, 0.4), (0, None, None)])
def test_clip_replaces_the_trainers_own(tmp_path, own, given, limit):
    callback = make_callback(clip=given, log=tmp_path / "mine")
    make_trainer(tmp_path, model := tiny_gpt2(), [callback], max_grad_norm=own).train()
    assert_like_oracle(tmp_path / "mine", model, oracle(tiny_gpt2(), limit=limit))
    assert not (tmp_path / "gradmeter").exists()


def test_measuring_changes_nothing_and_a_nan_keeps_its_place(tmp_path):
    models, callback = [tiny_gpt2() for _ in range(3)], make_callback()
    models[2].transformer.ln_f.bias.register_hook(lambda gradient: gradient * math.nan)
    for model, callbacks, steps in zip(models, ([], [callback], [callback]), (3, 3, 1)):
        make_trainer(tmp_path, model, callbacks, max_grad_norm=0, max_steps=steps).train()
    assert all(map(torch.equal, models[0].parameters(), models[1].parameters()))
    spoilt = [key for key, value in callback.meter.latest().items() if math.isnan(value)]
    assert spoilt == ["grad/norm", "grad/norm/transformer.ln_f.bias"]


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_loss_scale(tmp_path, fused):
    trainer = make_trainer(tmp_path, model := tiny_gpt2(), [make_callback()])
    trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0.5, fused=fused)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # As `fp16=True` gives it on a GPU.
    trainer.train()
    assert_like_oracle(tmp_path / "gradmeter", model, oracle(tiny_gpt2()))


def test_resuming_from_a_checkpoint_with_no_state_or_another(tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 1}
    make_trainer(tmp_path, tiny_gpt2(), [], max_steps=1, **arguments).train()
    make_trainer(tmp_path, tiny_gpt2(), [make_callback()], max_steps=2, **arguments).train(True)
    trainer = make_trainer(tmp_path, tiny_gpt2(), [make_callback(clip=clip.ZClip())], **arguments)
    with pytest.warns(UserWarning, match=r"goes on from step 2 without the state.*another clip policy"):
        trainer.train(True)
    steps, norms = load(tmp_path / "gradmeter").series("grad/norm")
    assert (steps.tolist(), norms.tolist()) == ([2, 3], close(oracle(tiny_gpt2())[0]["grad/norm"][1:], 2e-5))


def test_keys_reach_the_trainers_loggers_and_an_error_closes_the_run(tmp_path):
    from transformers import TrainerCallback

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            raise KeyboardInterrupt(logs)

    trainer = make_trainer(tmp_path, tiny_gpt2(), [Logger(), make_callback()])
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.train()
    assert caught.value.args[0]["grad/norm"] == load(tmp_path / "gradmeter").series("grad/norm")[1].item()
    assert "backward" not in vars(trainer.accelerator)


def test_bad_options_fail_at_once():
    with pytest.raises(TypeError, match=r"no option 'max_norm'\. It takes clip, skip"):
        make_callback(max_norm=1)
    with pytest.raises(TypeError, match="takes an instance"):
        make_callback(skip=skip.NonFinite)
    with pytest.raises(RuntimeError, match=r"runs in Trainer.train"):
        make_callback().on_train_begin(None, None, None)


@pytest.mark.parametrize(("library", "version"), [("transformers", "4.54.1"), ("accelerate", "1.8.1")])
def test_older_versions_are_refused_by_name(tmp_path, monkeypatch, library, version):
    trainer = make_trainer(tmp_path, tiny_gpt2(), [])
    monkeypatch.setattr(sys.modules[library], "__version__", version)
    with pytest.raises(RuntimeError, match=f"needs {library} .* or later, and this is {version}"):
        trainer.add_callback(make_callback())
        trainer.train()


def test_the_accelerate_example(tmp_path):
    forget_accelerator()
    cases.assert_example_learns("accelerate_loop.py", tmp_path, "runs/accelerate", 50)


def test_the_distilgpt2_example_is_killed_and_resumes(tmp_path):
    warnings.filterwarnings("ignore", ".*as when a job is killed")
    options = ["--output", str(tmp_path), "--steps", "6", "--save-every", "3"]
    command = [sys.executable, "-u", str(cases.EXAMPLES / "transformers_trainer.py"), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        assert any("'grad/norm'" in line for line in first.stdout)  # It logs at step 5.
        first.kill()
    before = load(tmp_path / "gradmeter").series("grad/norm")[1].tolist()
    assert [path.parent.name for path in tmp_path.glob("*/trainer_state.json")] == ["checkpoint-3"]
    subprocess.run(command, check=True)
    run = load(tmp_path / "gradmeter")
    steps, norms = run.series("grad/norm")
    assert steps.tolist() == [1, 2, 3, 4, 5, 6] and 3 <= len(before) < 6
    assert norms.tolist()[: len(before)] == close(before, 1e-5)
    assert run.series("clip/norm_after")[1].tolist() == close([1.0] * 6, 1e-5)
    assert 2 < run.series("loss")[1].mean() < 6  # Untrained weights would give ln 50257 = 10.8.
    assert len(run.series("grad/norm/transformer.h.5.mlp.c_fc.weight")[0]) == 6
    for path in tmp_path.glob("checkpoint-*/*"):  # A gigabyte, and pytest keeps its last few folders.
        path.unlink()
