import warnings

import pytest
import torch.distributed as dist

from tests.faults.job import Job, read, tagged
from tests.ranks import run_ranks


def test_a_second_job_is_warned_and_neither_spoils_the_others_file(tmp_path):
    with Job(tmp_path) as first:
        with pytest.warns(UserWarning, match="Another job is writing"):
            second = Job(tmp_path, tag=0.5)
        with second:
            for _ in range(3):
                for job, steps in ((first, 3), (second, 2)):
                    job.run(steps)
                    job.checkpoint()
    assert read(tmp_path) == (tagged(1, 6, 0.5), [])
    assert read(tmp_path / "launch-000001.arrows") == (tagged(1, 9), [])


def start_together(rank, folder):
    alone, _ = dist.new_subgroups(1)
    dist.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job = Job(folder, tag=rank / 4, group=alone)
    with job:
        dist.barrier()
        job.run(20)
    return sum("Another job" in str(x.message) for x in caught)


def test_jobs_that_start_at_the_same_moment_get_a_file_each(tmp_path):
    folder = tmp_path / "new" / "run"
    assert sum(run_ranks(3, start_together, folder)) >= 2
    launches = [read(path) for path in sorted(folder.glob("*.arrows"))]
    assert sorted(launches, key=lambda x: x[0][1]) == [(tagged(1, 20, tag), []) for tag in (0, 0.25, 0.5)]
    assert read(folder) == launches[-1]
    assert len(list(folder.iterdir())) == 4
