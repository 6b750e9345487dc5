"""Runs a plain function on real gloo ranks.

Ranks are forked from a server process that has imported torch and run nothing, which takes a fraction of a
second where spawning takes ten. The function must be defined at the top level of a test module.
"""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def run_ranks(count, function, *args, seconds=120, **kwargs):
    """Calls `function(rank, *args, **kwargs)` on `count` ranks, and returns their results."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = (count, folder, dict(os.environ), function, args, kwargs)
        processes = [_context.Process(target=_rank_main, args=(rank, *job)) for rank in range(count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        while (alive := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            if any(process.exitcode for process in processes):
                break
            multiprocessing.connection.wait(alive, timeout=1)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        if codes != [0] * count:
            errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            details = "\n".join(f"rank {path.stem}: {path.read_text()}" for path in errors[:2])
            pytest.fail(
                f"Exit codes {codes} (None is a rank that was still running)\n{details}", pytrace=False
            )
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(count)]


def _rank_main(rank, count, folder, environment, function, args, kwargs):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", module="gradmeter")
    warnings.filterwarnings("error", "(?s).*gradmeter")  # Those that point at the caller's line.
    try:
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=90)
        )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *args, **kwargs)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)


@contextmanager
def counting_collectives():
    """Yields a list that ends up with the size of the group of each collective that this rank ran."""
    groups = list(dist.distributed_c10d._world.pg_map)
    before = [group._get_sequence_number_for_group() for group in groups]
    sizes = []
    yield sizes
    for group, start in zip(groups, before):
        sizes += [group.size()] * (group._get_sequence_number_for_group() - start)
