"""Everyday mistakes in real loops, each beside its mended twin, and what only looks like one."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import _global_optimizer_post_hooks

import gradmeter
from gradmeter import track
from tests.ranks import run_ranks


class Classifier(nn.Module):
    def __init__(self, body, width):
        super().__init__()
        self.body, self.lm_head = body, nn.Linear(width, 16)

    def forward(self, input_ids, labels):
        logits = self.lm_head(self.body(input_ids.float() / 8))
        return {"loss": nn.functional.cross_entropy(logits, labels[:, 0])}


def mlp():
    return Classifier(nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Dropout(0.1)), 24)


def cnn():
    layers = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten()
    return Classifier(nn.Sequential(*layers), 16)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, attention_dropout=0.1, **sizes))


def batch(seed):
    tokens = torch.randint(16, (8, 16), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens}


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, done / 30))


def loop(model, optimizer, schedule=None, zero=None, steps=12, first_seed=0, **options):
    """The findings that came live, with the step at which each did."""
    found = []
    with gradmeter.attach(
        model, optimizer, on_finding=lambda x: found.append((meter.step, x)), **options
    ) as meter:
        for seed in range(first_seed, first_seed + steps):
            model(**batch(seed))["loss"].backward()
            optimizer.step()
            (zero or optimizer.zero_grad)()
            if schedule:
                schedule.step()
    return found


def kinds(found):
    return [finding["kind"] for _, finding in found]


def run_with(mistake, make, folder):
    torch.manual_seed(0)
    model = make().train(mistake != "eval_mode")
    trained = [own for name, own in model.named_parameters() if mistake != "head" or "lm_head" not in name]
    optimizer = torch.optim.AdamW(trained, lr=0 if mistake == "no rate" else 1e-3)
    zero = (lambda: None) if mistake == "not_zeroed" else model.zero_grad
    if mistake not in ("optimizer", "schedule", "resume"):
        return 0, loop(model, optimizer, warm_up(optimizer), zero, 14, log=folder)
    loop(model, optimizer, schedule := warm_up(optimizer), log=folder)
    again = torch.optim.AdamW(trained)
    new_schedule = warm_up(again)
    if mistake != "optimizer":
        again.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    if mistake != "schedule":
        new_schedule.load_state_dict(schedule.state_dict())
    return 12, loop(model, again, new_schedule, log=folder, step=12)


MISTAKES = {
    "head": ("not_optimized", 1, "Build the optimizer"),
    "not_zeroed": ("not_zeroed", 2, "zero_grad()"),
    "eval_mode": ("eval_mode", 1, "model.train()"),
    "no rate": ("zero_lr", 1, "learning rate was 0"),
    "optimizer": ("state_reset", 13, "load optimizer.state_dict() too"),
    "schedule": ("state_reset", 13, "load scheduler.state_dict() too"),
}


@pytest.mark.parametrize("make", [mlp, cnn, llama])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_early_and_is_in_the_run_folder(mistake, make, tmp_path):
    kind, step, mend = MISTAKES[mistake]
    start, ((told_at, found),) = run_with(mistake, make, tmp_path)
    assert (found["kind"], found["step"]) == (kind, step) and mend in found["message"]
    assert told_at <= start + 10
    assert [(own["kind"], own["step"]) for own in gradmeter.diagnose(tmp_path)] == [(kind, step)]
    if mistake == "head":
        assert found["parameter"] == "lm_head.weight"


@pytest.mark.parametrize("make", [mlp, cnn, llama])
def test_the_mended_twin_gets_nothing(make, tmp_path):
    assert run_with("resume", make, tmp_path)[1] == gradmeter.diagnose(tmp_path) == []


def test_an_optimizer_built_before_the_adapters():
    import peft

    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    with pytest.warns(UserWarning, match="No parameter had a gradient"):
        found = {finding["kind"]: finding for _, finding in loop(model, optimizer)}
    assert (
        found["not_optimized"]["evidence"]["tensors"] == 4 and "lora_A" in found["not_optimized"]["parameter"]
    )


def in_place(model):
    for parameter in model.parameters():
        parameter.grad.data.zero_()


def by_hand(model):
    for parameter in model.parameters():
        parameter.grad = None


@pytest.mark.parametrize("zero", [in_place, by_hand, lambda model: model.zero_grad(set_to_none=False)])
def test_any_way_of_zeroing_counts(zero):
    model = mlp()
    assert loop(model, torch.optim.SGD(model.parameters()), zero=functools.partial(zero, model)) == []


def test_frozen_layers_and_frozen_batch_norm_are_deliberate(tmp_path):
    frozen_norm, frozen_body = cnn(), mlp()
    frozen_norm.body[2].eval()
    frozen_body.body.eval().requires_grad_(False)
    assert loop(frozen_norm, torch.optim.SGD(frozen_norm.parameters())) == []
    assert loop(frozen_body, torch.optim.SGD(frozen_body.lm_head.parameters())) == []

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())

    def zero_and_freeze():
        optimizer.zero_grad()
        model.body.requires_grad_(False)

    assert loop(model, optimizer, zero=zero_and_freeze, steps=20, log=tmp_path) == []
    assert [(own["kind"], own["severity"]) for own in gradmeter.diagnose(tmp_path)] == [("dead", "note")]


def test_a_model_left_in_eval_mode_after_a_validation():
    model, steps = mlp(), iter(range(1, 99))
    optimizer = torch.optim.SGD(model.parameters())
    ((_, found),) = loop(model, optimizer, zero=lambda: model.train(next(steps) < 15).zero_grad(), steps=30)
    assert (found["kind"], found["step"]) == ("eval_mode", 16)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gans_two_optimizers_are_deliberate(fused):
    model, found = nn.ModuleDict({"maker": nn.Linear(4, 4), "critic": nn.Linear(4, 1)}), []
    maker, critic = (torch.optim.Adam(part.parameters(), fused=fused) for part in model.values())
    with (
        gradmeter.attach(model, maker, on_finding=found.append),
        gradmeter.attach(model, critic, on_finding=found.append),
    ):
        for step in range(1, 61):
            for optimizer in (critic, maker) if step % 5 == 0 else (critic,):
                optimizer.zero_grad()
                for _ in range(2):  # Accumulation.
                    model.critic(model.maker(torch.randn(64, 4))).square().mean().backward()
                optimizer.step()
    assert found == []
    assert not _global_optimizer_post_hooks


def _on_two_ranks(rank):
    found = {}
    for name, make in {"mlp": mlp, "cnn": cnn, "llama": llama}.items():
        for first_seed in (0, 100 * rank):
            torch.manual_seed(0)
            model = nn.parallel.DistributedDataParallel(make())
            tracker = track.Correlation() if name == "cnn" else track.Noise(8)
            own = loop(model, torch.optim.SGD(model.parameters()), first_seed=first_seed, track=tracker)
            found.setdefault(name, []).append(kinds(own))
    for name, zero in {"sharded": lambda: None, "sharded twin": None}.items():
        model = fully_shard(mlp())
        found[name] = kinds(loop(model, torch.optim.SGD(model.parameters()), zero=zero))
    model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True).train(rank == 0)
    found["one rank"] = kinds(loop(model, torch.optim.SGD(model.parameters()), zero=lambda: by_hand(model)))
    return found


def test_mistakes_on_two_ranks_reach_both():
    first, second = run_ranks(2, _on_two_ranks)
    same_data = {name: [["same_data"], []] for name in ("mlp", "cnn", "llama")}
    assert (
        first
        == second
        == {**same_data, "sharded": ["not_zeroed"], "sharded twin": [], "one rank": ["eval_mode"]}
    )


@pytest.mark.parametrize("make", [mlp, cnn, llama])
@pytest.mark.parametrize("mistake", [None, "head", "no rate", "optimizer"])
def test_under_trainer(mistake, make, tmp_path):
    """It zeroes the gradients, sets train mode and shards the data by itself."""
    from transformers import Trainer, TrainingArguments

    from gradmeter.integrations.transformers import GradmeterCallback

    def train(steps, checkpoint=None):
        torch.manual_seed(0)
        model = make()
        trained = [
            own for name, own in model.named_parameters() if mistake != "head" or "lm_head" not in name
        ]
        options = {
            "save_steps": 6,
            "save_only_model": mistake == "optimizer",
            "use_cpu": True,
            "warmup_steps": 3,
        }
        Trainer(
            model,
            TrainingArguments(
                tmp_path, max_steps=steps, max_grad_norm=0, dataloader_pin_memory=False, **options
            ),
            train_dataset=[{name: rows[0] for name, rows in batch(seed).items()} for seed in range(200)],
            optimizers=(torch.optim.AdamW(trained, lr=0 if mistake == "no rate" else 1e-3), None),
            callbacks=[GradmeterCallback(on_finding=lambda finding: found.add(finding["kind"]))],
        ).train(resume_from_checkpoint=checkpoint)

    found = set()
    train(12)
    train(18, str(tmp_path / "checkpoint-12"))
    assert found == ({MISTAKES[mistake][0]} if mistake else set())
