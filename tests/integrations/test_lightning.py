"""Lightning's Trainer, in one process and on two ranks."""

import csv
import math
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradmeter
from gradmeter import clip, skip
from tests.integrations import cases
from tests.integrations.cases import assert_like_oracle, flat_gradient, load, oracle_training
from tests.integrations.engines import prepare_rank
from tests.layouts import BATCH, batch, loss_of, make_model
from tests.ranks import run_ranks
from tests.support import close, whole

pytestmark = [cases.only_our_warnings, pytest.mark.timeout(1000)]
LIMIT = 0.1


def _workers():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def make_module(package="lightning.pytorch", **methods):
    class Module(import_module(package).LightningModule):
        spoilt = None

        def __init__(self):
            super().__init__()
            self.net = make_model(tied=True)

        def configure_model(self):
            if (mesh := getattr(self.trainer.strategy, "device_mesh", None)) is not None:
                for unit in (self.net.first, self.net.second, self.net):
                    fully_shard(unit, mesh=mesh["data_parallel"])

        def training_step(self, piece):
            (worker, workers), step = _workers(), self.current_epoch + 1
            tokens, targets = (x.chunk(workers)[worker].chunk(2)[piece] for x in batch(step))
            loss = loss_of(self.net(tokens), targets)
            self.log("mine", float(step))
            return loss * math.nan if (step, worker) == (self.spoilt, 0) else loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    return type("Module", (Module,), methods)()


def _strategy(pl, layout):
    """Lightning offers DeepSpeed only to GPUs. This subclass differs in taking the CPU."""

    class Zero(pl.strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def backward(self, loss, *args, **kwargs):
            """Lightning and DeepSpeed each divide by the number of micro-batches. This undoes one of them."""
            return super().backward(2 * loss, *args, **kwargs)

        def setup_environment(self):
            prepare_rank()
            self.accelerator.setup_device(self.root_device)
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    makers = {
        "fsdp2": lambda: pl.strategies.ModelParallelStrategy(2, 1),
        "zero2": lambda: Zero(
            logging_batch_size_per_gpu=1, allgather_bucket_size=500, reduce_bucket_size=500
        ),
    }
    return makers[layout]() if layout in makers else layout


def fit(folder, layout="auto", module=None, checkpoint=None, package="lightning.pytorch", own=(), **options):
    """Each epoch is one step of two micro-batches."""
    from gradmeter.integrations.lightning import GradmeterCallback

    pl, callback = import_module(package), GradmeterCallback(**options)
    arguments = {
        "accelerator": "cpu",
        "devices": _workers()[1],
        "strategy": _strategy(pl, layout),
        "logger": pl.loggers.CSVLogger(folder),
        "callbacks": [pl.callbacks.ModelCheckpoint(folder / "saved", "{epoch}", save_top_k=-1), callback],
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": LIMIT,
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(**arguments | dict(own))
    trainer.fit(module or make_module(package), [0, 1], ckpt_path=checkpoint)
    return trainer, callback


def oracle(steps=3, limit=LIMIT):
    def loss_at(model, step):
        tokens, targets = batch(step)
        return loss_of(model.net(tokens), targets)

    return oracle_training(nn.ModuleDict({"net": make_model(tied=True)}), loss_at, steps, limit)


def _first(folder):
    return folder / "lightning_logs" / "version_0"


def _logged(folder, key):
    with (_first(folder) / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[key])) for row in csv.DictReader(file) if row.get(key)]


def _norms(layout, folder, package="lightning.pytorch"):
    trainer, _ = fit(folder, layout, package=package)
    assert_like_oracle(_first(folder) / "gradmeter", trainer.lightning_module, expected := oracle())
    for key in ("grad/norm", "loss"):
        steps, values = zip(*_logged(folder, key))
        assert steps == tuple(step for step, _ in _logged(folder, "mine")) == (0, 1, 2)
        assert values == close(tuple(expected[0][key]), 2e-5)
    assert not _logged(folder, "grad/norm/net.embed.weight")
    assert trainer.gradient_clip_val == LIMIT and "backward" not in vars(trainer.strategy)
    assert (layout == "fsdp2") == hasattr(trainer.lightning_module.net.head.weight, "full_tensor")


def _trackers(layout, folder):
    workers = _workers()[1]
    size, model = BATCH // 2 // workers, make_model(tied=True)
    own = {"max_epochs": 1, "gradient_clip_val": None}
    seen = None if layout == "zero2" else size
    _, callback = fit(folder, layout, own=own, track=cases.all_trackers(seen))
    pairs = zip(*(x.split(size) for x in batch(1)))
    pieces = [flat_gradient(model, lambda net, x=x, y=y: loss_of(net(x), y)) for x, y in pairs]
    cases.assert_tracked(callback.meter.latest(), torch.stack(pieces).view(workers, 2, -1), seen)


def _skipping(layout, folder):
    trainer, callback = fit(
        folder, layout, make_module(spoilt=2), own={"max_epochs": 2}, skip=skip.NonFinite()
    )
    _, start, moves = oracle(1)
    for name, weight in trainer.lightning_module.named_parameters():
        assert torch.allclose(whole(weight).double(), start[name] + moves[name], atol=1e-6)
    assert callback.meter.latest()["skip/total"] == 1


def _resuming(layout, folder):
    weights = []
    for checkpoint in (None, folder / "saved" / "epoch=1.ckpt"):
        trainer, callback = fit(
            folder, layout, None, checkpoint, own={"max_epochs": 4}, clip=clip.Adaptive(0.5)
        )
        weights.append([whole(x) for x in trainer.lightning_module.parameters()])
        assert load(_first(folder) / "gradmeter").series("clip/factor")[0].tolist() == [1, 2, 3, 4]
    assert all(map(torch.equal, *weights)) and callback.meter.step == 4
    assert len(list(folder.rglob("run.json"))) == 1


CHECKS = (_norms, _trackers, _skipping, _resuming)
ALONE, SPREAD = cases.on_layouts(CHECKS, "auto"), cases.on_layouts(CHECKS, "ddp", "fsdp2", "zero2")


@pytest.mark.parametrize("name", ALONE)
def test_one_process(name, tmp_path):
    ALONE[name](tmp_path)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(2, cases.run_cases, SPREAD, tmp_path_factory.mktemp("lightning"), seconds=900)


@pytest.mark.parametrize("name", SPREAD)
def test_two_ranks(ranks, name):
    cases.assert_passed(ranks, name)


def test_the_package_under_its_other_name(tmp_path):
    _norms("auto", tmp_path, "pytorch_lightning")


def test_clip_replaces_the_trainers_own(tmp_path):
    trainer, _ = fit(tmp_path, own={"gradient_clip_val": 0.001}, clip=LIMIT, log=tmp_path / "mine")
    assert_like_oracle(tmp_path / "mine", trainer.lightning_module, oracle())


def test_clipping_by_value_is_taken_over(tmp_path):
    own = {"gradient_clip_val": 0.001, "gradient_clip_algorithm": "value", "max_epochs": 1}
    trainer, callback = fit(tmp_path, own=own)
    series, start, moves = oracle(1, None)
    assert callback.meter.grad_norm.item() == close(series["grad/norm"][0], 2e-5)
    for name, weight in trainer.lightning_module.named_parameters():
        assert torch.allclose(weight.double(), start[name] + moves[name].clamp(-5e-4, 5e-4), atol=1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_loss_scale(tmp_path, fused):
    from lightning.pytorch.plugins import MixedPrecision

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    module = make_module(
        configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), 0.5, fused=fused)
    )
    fit(tmp_path, module=module, own={"plugins": plugin}, log=tmp_path)
    assert_like_oracle(tmp_path, module, oracle(), 5e-3)


def test_manual_optimization_with_two_optimizers(tmp_path):
    def configure_optimizers(self):
        return [
            torch.optim.SGD([x for x in self.parameters() if (x.ndim > 1) == kind], 0.5) for kind in (0, 1)
        ]

    def training_step(self, piece):
        self.manual_backward(super(type(self), self).training_step(piece) / 2)
        for optimizer in self.optimizers() if piece else ():
            optimizer.step()
            optimizer.zero_grad()

    module = make_module(configure_optimizers=configure_optimizers, training_step=training_step)
    module.automatic_optimization = False
    own = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    fit(tmp_path, module=module, own=own, clip=LIMIT, log=tmp_path)
    series, start, moves = oracle()
    assert_like_oracle(tmp_path, module, (series | {"loss": [x / 2 for x in series["loss"]]}, start, moves))


def test_a_modules_own_clip_is_reported(tmp_path):
    def configure_gradient_clipping(self, optimizer, **limits):
        self.clip_gradients(optimizer, **limits)

    module = make_module(configure_gradient_clipping=configure_gradient_clipping)
    with pytest.raises(ValueError, match=r"would clip twice\. Remove it"):
        fit(tmp_path, module=module, clip=1.0)
    with pytest.warns(UserWarning, match=r"are reported as raw\. Remove it"):
        assert fit(tmp_path, module=module)[1].meter.grad_norm.item() == close(LIMIT, 1e-4)


def test_a_second_fit_goes_on_and_no_logger_is_needed(tmp_path):
    trainer, _ = fit(tmp_path, own={"max_epochs": 2, "logger": False, "default_root_dir": tmp_path})
    trainer.fit_loop.max_epochs = 3
    trainer.fit(trainer.lightning_module, [0, 1])
    assert_like_oracle(tmp_path / "gradmeter", trainer.lightning_module, oracle())


def test_the_example(tmp_path):
    cases.assert_example_learns(
        "lightning_trainer.py", tmp_path, _first(tmp_path / "runs/lightning") / "gradmeter", 200
    )


def test_batches_are_kept_on_request(tmp_path):
    import lightning

    from gradmeter.integrations.lightning import GradmeterCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    callback = GradmeterCallback(keep_batches=True, log=tmp_path, skip=skip.NonFinite())
    lightning.Trainer(max_epochs=1, callbacks=[callback], **quiet).fit(
        Model(), iter(torch.tensor([[1], [torch.inf], [3]]))
    )
    assert [own["batch"].tolist() for own in gradmeter.load(tmp_path).batches(2)] == [[torch.inf]]
