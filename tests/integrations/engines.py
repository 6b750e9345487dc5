"""DeepSpeed engines around the layouts' model, and DeepSpeed's own readers of what they hold."""

import gc
from importlib import import_module

import torch
import torch.distributed as dist

from tests.layouts import BATCH, batch, loss_of, make_model
from tests.versions import is_older

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 10, "hysteresis": 1}},
}
_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
_WIDE_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}

# The stage, the precision, and more settings: for `zero_optimization`, and for the top level.
CONFIGS = {
    **{f"zero{stage}-{kind}": (stage, kind, {}, {}) for stage in range(4) for kind in PRECISIONS},
    **{f"zero{stage}-bf16-fp32_sums": (stage, "bf16", {}, _WIDE_SUMS) for stage in (1, 2, 3)},
    **{f"zero{stage}-fp32-offload": (stage, "fp32", _OFFLOAD, {}) for stage in (1, 2, 3)},
    # On stage 0 this DeepSpeed divides by its loss scale, though it has not multiplied by it.
    "zero0-fp16": (0, "fp16", {}, {"fp16": {"enabled": True, "loss_scale": 1}}),
    "zero2-fp32-round_robin": (2, "fp32", {"round_robin_gradients": True}, {}),
    "zero3-fp32-sub_groups": (3, "fp32", {"sub_group_size": 100}, {}),
}
if is_older("deepspeed", "0.20"):  # It uses no ZeRO for this, so its own readers fail.
    del CONFIGS["zero1-bf16-fp32_sums"]


def prepare_rank():
    from deepspeed.accelerator import get_accelerator

    # Its all-reduce through shared memory takes minutes to compile, and without it gloo does the same.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    # DeepSpeed asks for float16 hardware, and torch's float16 works on any CPU.
    get_accelerator().is_fp16_supported = lambda: True
    if is_older("deepspeed", "0.19"):  # On CPUs it writes to weights that require a gradient.
        zero = import_module("deepspeed.runtime.zero.stage_1_and_2")
        zero.DeepSpeedZeroOptimizer.step = torch.no_grad()(zero.DeepSpeedZeroOptimizer.step)
    gc.freeze()  # Each new engine runs many full collections.


def config_of(name, pieces=2, **settings):
    stage, precision, zero, others = CONFIGS[name]
    return {
        "train_micro_batch_size_per_gpu": BATCH // pieces // dist.get_world_size(),
        "gradient_accumulation_steps": pieces,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 500,
            "allgather_bucket_size": 500,
            **zero,
        },
        **PRECISIONS[precision],
        **others,
        **settings,
    }


def make_engine(name, kind=torch.optim.SGD, model=None, scheduler=None, settings=None, **options):
    import deepspeed

    model = model or make_model(tied=True)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == is_matrix]} for is_matrix in (1, 0)
    ]
    config = config_of(name, **settings or {})
    optimizer = kind(groups, **{"lr": 0.5, **options})
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train_step(engine, number, meter=None, scale=1.0, before_step=lambda: None):
    """One optimizer step on `batch(number)`. Returns what `before_step` gave at the boundary."""
    pieces = engine.gradient_accumulation_steps()
    tokens, targets = (x.chunk(dist.get_world_size())[dist.get_rank()].chunk(pieces) for x in batch(number))
    for piece in range(pieces):
        loss = loss_of(engine(tokens[piece]).float(), targets[piece])
        engine.backward(loss * scale)
        if meter:
            meter.record(loss=loss)
        seen = before_step() if piece == pieces - 1 else None
        engine.step()
    return seen


def gradients_of(engine):
    """The stored gradients, whole and unscaled, by DeepSpeed's public reader."""
    from deepspeed.utils import safe_get_full_grad

    scale = getattr(engine.optimizer, "loss_scale", None) or 1
    return {name: safe_get_full_grad(p).double() / scale for name, p in engine.module.named_parameters()}


def weights_of(engine):
    """The whole weights that the optimizer updates."""
    from deepspeed.utils import safe_get_full_fp32_param

    wrapper, masters = engine.optimizer, {}
    if not engine.zero_optimization() and hasattr(wrapper, "fp16_groups"):
        for number, group in enumerate(wrapper.fp16_groups):
            held = torch.cat([x.flatten() for x in wrapper.param_groups[number]["params"]])
            masters.update(zip(group, held.split([p.numel() for p in group])))
    if engine.zero_optimization_stage() == 2 and engine.zero_round_robin_gradients():
        masters = {p: p for p in engine.module.parameters()}  # The public reader does not follow that order.
    return {
        name: (
            masters.get(p, p).view(p.shape)
            if masters or not engine.zero_optimization()
            else safe_get_full_fp32_param(p)
        )
        .detach()
        .double()
        for name, p in engine.module.named_parameters()
    }
