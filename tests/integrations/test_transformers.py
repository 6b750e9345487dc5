"""Hugging Face's Trainer and Accelerate, in one process and on two ranks."""

import math
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist

import gradmeter
from gradmeter import clip, skip
from tests.integrations import cases
from tests.integrations.cases import assert_like_oracle, flat_gradient, load
from tests.integrations.huggingface import (
    LIMIT,
    TOKENS,
    forget_accelerator,
    logged,
    loss_of,
    make_callback,
    make_trainer,
    oracle,
    tiny_gpt2,
    workers,
)
from tests.ranks import run_ranks
from tests.support import close, whole

pytestmark = [cases.only_our_warnings, pytest.mark.timeout(1000)]


def _model(folder, layout):
    if not layout.startswith("fsdp2"):
        return tiny_gpt2(layout)
    from transformers import DistributedConfig, GPT2LMHeadModel

    tiny_gpt2(layout).save_pretrained(folder / "model")
    dist.barrier()
    model = GPT2LMHeadModel.from_pretrained(
        folder / "model", distributed_config=DistributedConfig(fsdp_size=2)
    )
    assert all(isinstance(x, torch.distributed.tensor.DTensor) for x in model.parameters())
    return model


def _norms(layout, folder):
    trainer = make_trainer(folder, model := _model(folder, layout), [make_callback()])
    trainer.train()
    expected = oracle(tiny_gpt2(layout))
    assert_like_oracle(folder / "gradmeter", model, expected)
    for own, key in (("grad_norm", "grad/norm"), ("grad/norm", "grad/norm"), ("loss", "loss")):
        assert logged(trainer, own) == close(expected[0][key], 2e-5)
    assert logged(trainer, "clip/norm_after") == close([LIMIT] * 3, 1e-5)
    assert not any(key.startswith("grad/norm/") for key in trainer.state.log_history[0])
    assert trainer.args.max_grad_norm == LIMIT and "log" not in vars(trainer)


def _trackers(layout, folder):
    size = 4 // workers()
    callback = make_callback(track=cases.all_trackers(size))
    make_trainer(folder, _model(folder, layout), [callback], max_steps=1, max_grad_norm=0).train()
    model = tiny_gpt2(layout)
    pieces = torch.stack([flat_gradient(model, partial(loss_of, tokens=x)) for x in TOKENS.split(size)])
    cases.assert_tracked(callback.meter.latest(), pieces.view(2, workers(), -1).transpose(0, 1), size)


def _skipping(layout, folder):
    model, passes = _model(folder, layout), []

    def spoil_step_two(module, inputs, output):
        passes.append(None)
        if len(passes) == 3 and trainer.args.process_index == 0:
            output.loss.mul_(math.nan)

    model.register_forward_hook(spoil_step_two)
    trainer = make_trainer(folder, model, [make_callback(skip=skip.NonFinite())])
    trainer.train()
    assert logged(trainer, "skip/skipped") == [0, 1, 0]
    assert logged(trainer, "grad_norm")[::2] == close(oracle(tiny_gpt2(layout))[0]["grad/norm"][:2], 2e-5)


def _resuming(layout, folder):
    weights, arguments = [], {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    for checkpoint in (None, str(folder / "checkpoint-2")):
        model, callback = _model(folder, layout), make_callback(clip=clip.Adaptive(0.5))
        make_trainer(folder, model, [callback], **arguments).train(checkpoint)
        weights.append([whole(x) for x in model.parameters()])
        assert load(folder / "gradmeter").series("clip/factor")[0].tolist() == [1, 2, 3, 4]
    assert all(map(torch.equal, *weights)) and callback.meter.step == 4


def _retied(folder):
    """Loading ties the head to the embedding after both are sharded, so no one hook sees its gradient."""
    callback = make_callback(track=gradmeter.track.Noise(2))
    with pytest.warns(UserWarning, match=r"leaves out 1 parameters, such as transformer\.wte"):
        make_trainer(folder, model := _model(folder, "fsdp2-tied"), [callback], max_steps=1).train()
    assert_like_oracle(folder / "gradmeter", model, oracle(tiny_gpt2(), 1))


def _accelerate(folder):
    from accelerate import Accelerator

    forget_accelerator()
    accelerator, plain = Accelerator(cpu=True, gradient_accumulation_steps=2), tiny_gpt2()
    model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), lr=0.5))
    with gradmeter.attach(model, optimizer, clip=LIMIT, log=folder) as meter:
        for tokens in TOKENS.chunk(workers())[accelerator.process_index].chunk(2) * 3:
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_of(model, tokens))
                meter.record(loss=loss)
                optimizer.step()
                optimizer.zero_grad()
    assert_like_oracle(folder, plain, oracle(tiny_gpt2()))
    assert (model is plain) == (workers() == 1)


CHECKS = (_norms, _trackers, _skipping, _resuming)
ALONE = cases.on_layouts(CHECKS, "plain", "lora") | {"accelerate": _accelerate}
SPREAD = cases.on_layouts(CHECKS, "ddp", "lora", "fsdp2") | {"accelerate": _accelerate, "retied": _retied}
del SPREAD["resuming-fsdp2"]  # The Trainer itself can't resume a model that was sharded as it was loaded.


@pytest.mark.parametrize("name", ALONE)
def test_one_process(name, tmp_path):
    ALONE[name](tmp_path)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(2, cases.run_cases, SPREAD, tmp_path_factory.mktemp("transformers"), seconds=900)


@pytest.mark.parametrize("name", SPREAD)
def test_two_ranks(ranks, name):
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
