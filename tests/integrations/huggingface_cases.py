"""Checks of the Trainer and of Accelerate that run on each layout: `check(layout, folder)`."""

import math
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import gradmeter
from gradmeter import clip, skip
from tests.integrations import cases
from tests.integrations.cases import assert_like_oracle, flat_gradient, load
from tests.integrations.engines import config_of
from tests.integrations.huggingface import (
    LIMIT,
    TOKENS,
    logged,
    loss_of,
    make_callback,
    make_trainer,
    oracle,
    set_up_accelerate,
    tiny_gpt2,
    workers,
)
from tests.support import close, whole


def make_model(layout, folder):
    if not layout.startswith("loaded"):
        return tiny_gpt2(layout)
    from transformers import DistributedConfig, GPT2LMHeadModel

    tiny_gpt2(layout).save_pretrained(folder / "model")
    dist.barrier()
    model = GPT2LMHeadModel.from_pretrained(
        folder / "model", distributed_config=DistributedConfig(fsdp_size=2)
    )
    assert all(isinstance(x, DTensor) for x in model.parameters())
    return model


def _train(layout, folder, model, callback, checkpoint=None, **changes):
    kind = {"fsdp2": "MULTI_GPU", "zero0": "DEEPSPEED", "zero2": "DEEPSPEED"}.get(layout)
    if kind:
        changes |= {"use_cpu": False, "accelerator_config": {"use_configured_state": True}}
    if layout == "fsdp2":
        config = {"version": 2, "fsdp_version": 2, "transformer_layer_cls_to_wrap": "GPT2Block"}
        changes |= {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    elif kind:
        automatic = dict.fromkeys(("gradient_clipping", "train_micro_batch_size_per_gpu"), "auto")
        changes["deepspeed"] = config_of(f"{layout}-fp32", **automatic)
    with set_up_accelerate(kind):
        trainer = make_trainer(folder, model, [callback], **changes)
        trainer.train(checkpoint)
    if layout == "fsdp2":
        assert all(isinstance(x, DTensor) for x in model.parameters())
    elif kind:
        assert f"zero{trainer.model_wrapped.zero_optimization_stage()}" == layout
        assert trainer.model_wrapped.gradient_clipping() == trainer.args.max_grad_norm
    return trainer


def _trackers_for(layout):
    return cases.all_trackers(None if layout.startswith("zero") else 4 // workers())


def _assert_tracked(layout, meter):
    size, model = 4 // workers(), tiny_gpt2(layout)
    pieces = torch.stack([flat_gradient(model, partial(loss_of, tokens=x)) for x in TOKENS.split(size)])
    pieces = pieces.view(2, workers(), -1).transpose(0, 1)
    cases.assert_tracked(meter.latest(), pieces, None if layout.startswith("zero") else size)


def _spoil_step_two(model):
    passes = []

    def spoil(module, inputs, output):
        passes.append(None)
        if len(passes) == 3 and not (dist.is_initialized() and dist.get_rank()):
            output.logits.register_hook(lambda gradient: gradient * math.nan)

    model.register_forward_hook(spoil)
    return model


def _assert_skipped_step_two(layout, folder):
    run = load(folder)
    assert run.series("skip/skipped")[1].tolist() == [0, 1, 0]
    expected = oracle(tiny_gpt2(layout))[0]["grad/norm"][:2]
    assert run.series("grad/norm")[1].tolist()[::2] == close(expected, 2e-5)


def _assert_resumes(train, folder):
    """`train(resumes)` ends on step 4, saves on step 2, and gives its model and meter."""
    weights = []
    for resumes in (False, True):
        model, meter = train(resumes)
        weights.append([whole(x) for x in model.parameters()])
        assert load(folder).series("clip/factor")[0].tolist() == [1, 2, 3, 4]
    assert all(map(torch.equal, *weights)) and meter.step == 4


def trainer_norms(layout, folder):
    trainer = _train(layout, folder, model := make_model(layout, folder), make_callback())
    expected = oracle(tiny_gpt2(layout))
    assert_like_oracle(folder / "gradmeter", model, expected)
    for own, key in (("grad_norm", "grad/norm"), ("grad/norm", "grad/norm"), ("loss", "loss")):
        assert logged(trainer, own) == close(expected[0][key], 2e-5)
    assert logged(trainer, "clip/norm_after") == close([LIMIT] * 3, 1e-5)
    assert not any(key.startswith("grad/norm/") for key in trainer.state.log_history[0])
    assert trainer.args.max_grad_norm == LIMIT and "log" not in vars(trainer)


def trainer_trackers(layout, folder):
    callback = make_callback(track=_trackers_for(layout))
    _train(layout, folder, make_model(layout, folder), callback, max_steps=1, max_grad_norm=0)
    _assert_tracked(layout, callback.meter)


def trainer_skipping(layout, folder):
    model = _spoil_step_two(make_model(layout, folder))
    trainer = _train(layout, folder, model, make_callback(skip=skip.NonFinite()))
    assert logged(trainer, "skip/skipped") == [0, 1, 0]
    _assert_skipped_step_two(layout, folder / "gradmeter")


def trainer_resuming(layout, folder):
    def train(resumes):
        model, callback = make_model(layout, folder), make_callback(clip=clip.Adaptive(0.5))
        checkpoint = str(folder / "checkpoint-2") if resumes else None
        saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        _train(layout, folder, model, callback, checkpoint, optim="adamw_torch", learning_rate=0.01, **saving)
        return model, callback.meter

    _assert_resumes(train, folder / "gradmeter")


def _accelerate(layout, folder, plain, steps=3, resumes=False, **options):
    """The manual's loop. It saves its state after step 2."""
    from accelerate import Accelerator, DeepSpeedPlugin

    is_engine = layout.startswith("zero")
    with set_up_accelerate("DEEPSPEED" if is_engine else None):
        plugin = DeepSpeedPlugin(hf_ds_config=config_of(f"{layout}-fp32")) if is_engine else None
        accelerator = Accelerator(cpu=not is_engine, deepspeed_plugin=plugin, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), lr=0.5))
        assert type(model).__name__ == {"plain": "GPT2LMHeadModel", "ddp": "DistributedDataParallel"}.get(
            layout, "DeepSpeedEngine"
        )
        with gradmeter.attach(model, optimizer, log=folder / "run", **options) as meter:
            accelerator.register_for_checkpointing(meter)
            if resumes:
                accelerator.load_state(str(folder / "state"))
            for step in range(meter.step + 1, steps + 1):
                for tokens in TOKENS.view(2, workers(), -1, 6)[:, accelerator.process_index]:
                    with accelerator.accumulate(model):
                        meter.record(loss=(loss := loss_of(model, tokens)))
                        accelerator.backward(loss)
                        optimizer.step()
                        optimizer.zero_grad()
                if step == 2:
                    accelerator.save_state(str(folder / "state"))
    return plain, meter


def accelerate_norms(layout, folder):
    model, _ = _accelerate(layout, folder, tiny_gpt2(), clip=LIMIT)
    assert_like_oracle(folder / "run", model, oracle(tiny_gpt2()))


def accelerate_trackers(layout, folder):
    _assert_tracked(layout, _accelerate(layout, folder, tiny_gpt2(), 1, track=_trackers_for(layout))[1])


def accelerate_skipping(layout, folder):
    _accelerate(layout, folder, _spoil_step_two(tiny_gpt2()), clip=LIMIT, skip=skip.NonFinite())
    _assert_skipped_step_two(layout, folder / "run")


def accelerate_resuming(layout, folder):
    def train(resumes):
        return _accelerate(layout, folder, tiny_gpt2(), 4, resumes, clip=clip.Adaptive(0.5))

    _assert_resumes(train, folder / "run")


TRAINER = (trainer_norms, trainer_trackers, trainer_skipping, trainer_resuming)
ACCELERATE = (accelerate_norms, accelerate_trackers, accelerate_skipping, accelerate_resuming)
