"""NCCL's rules for collectives, whose values gloo carries."""

from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist


@contextmanager
def simulated_nccl(machine, config="cuda:nccl"):
    """Inside `simulated_cuda`, on gloo ranks: every group says that its backends are `config`.

    `machine.collectives` has the name and device of each collective.
    """
    has_cpu = "cpu:" in config
    with (
        mock.patch.object(dist, "get_backend_config", lambda group=None: config),
        mock.patch.object(dist, "get_backend", lambda group=None: config if has_cpu else "nccl"),
        # Objects travel on the CPU if a backend allows it, and else on whichever GPU is current.
        mock.patch.object(
            dist.distributed_c10d, "_get_object_coll_device", lambda group=None: "cpu" if has_cpu else "cuda"
        ),
        mock.patch.object(machine, "refuses_cpu_collectives", not has_cpu),
    ):
        yield
