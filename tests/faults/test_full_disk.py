import random
import resource
import subprocess
import warnings
from contextlib import contextmanager, suppress

import pyarrow as pa
import pytest

from tests.faults.job import Job, read, tagged
from tests.ranks import run_ranks


@contextmanager
def filled(disk):
    with suppress(OSError):
        (disk / "ballast").write_bytes(bytes(2 << 20))
    yield
    (disk / "ballast").unlink()


@contextmanager
def over_quota(disk):
    """A limit on the size of files, which needs no privilege. Like a disk, it cuts a write short."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    used = max((path.stat().st_size for path in disk.glob("run/*.arrows")), default=0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (used + 100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(params=[over_quota, filled])
def full(request, tmp_path):
    """What leaves `tmp_path` without room for a while."""
    if request.param is over_quota:
        yield over_quota
        return
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True
    )
    if mounted.returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield filled
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def run_and_flush(job, steps):
    """With more bytes than can be left free in a file's last block."""
    job.run(steps, **{f"noise{number}": random.random() for number in range(1000)})
    return job.checkpoint()


def full_for_a_while(disk, full, others):
    with Job([disk / "run", others]) as job:
        run_and_flush(job, 3)
        with full(disk):
            run_and_flush(job, 4)
        job.run(2)
    return tagged(1, 3) | tagged(8, 9), 9


def full_from_the_start(disk, full, others):
    with full(disk):
        job = Job([disk / "run", others])
        run_and_flush(job, 4)
    with job:
        job.run(2)
    return tagged(5, 6), 6


def full_while_going_back(disk, full, others):
    with Job([disk / "run", others]) as job:
        job.run(2)
        early = job.checkpoint()
        job.run(6)
        job.checkpoint()
        with full(disk):
            job.meter.load_state_dict(early)
            run_and_flush(job, 4)
        job.run(1)
    return tagged(1, 2) | tagged(7, 7), 13  # Steps 3 to 6 of the abandoned course must not show through.


def full_to_the_end(disk, full, others):
    job = Job([disk / "run", others])
    run_and_flush(job, 3)
    with full(disk), job:
        run_and_flush(job, 4)
    return tagged(1, 3), 7


def observe(rank, scenario, disk, full):
    seen = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected, count = scenario(disk, full, lambda step, row: seen.append(step))
    assert len(seen) == count
    return expected, [str(x.message) for x in caught]


@pytest.mark.parametrize(
    "scenario", [full_for_a_while, full_from_the_start, full_while_going_back, full_to_the_end]
)
def test_a_full_disk_costs_only_the_steps_that_did_not_fit(scenario, full, tmp_path):
    ((expected, warned),) = run_ranks(1, observe, scenario, tmp_path, full)
    assert len(warned) == 1
    assert "Folder(" in warned[0] and "OSError" in warned[0] and "dropped 4 steps" in warned[0]
    assert read(tmp_path / "run") == (expected, [])
    for path in tmp_path.glob("run/*.arrows"):
        with pa.ipc.open_stream(path) as stream:
            assert stream.read_all().num_rows


def test_a_path_that_can_never_work_fails_at_attach(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file" / "run"):
        with pytest.raises(OSError, match="can't be written"):
            Job(path)
