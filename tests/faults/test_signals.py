import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.faults.job import Job, read, tagged
from tests.ranks import _context


def train_until_killed(folder, started):
    """Notes when each step ended, in a file of its own."""
    job = Job(folder)
    with folder.with_suffix(".times").open("w", buffering=1) as times:
        started.set()
        for _ in range(10_000):
            job.run(1)
            print(time.time(), file=times)
            time.sleep(0.02)


def test_sigkill_at_random_moments_loses_at_most_five_seconds(tmp_path):
    choose, jobs = random.Random(0).uniform, []
    for number, delay in enumerate([0, choose(0, 2), choose(2, 5), choose(6, 7), choose(7, 9)]):
        folder, started = tmp_path / str(number), _context.Event()
        process = _context.Process(target=train_until_killed, args=(folder, started), daemon=True)
        process.start()
        assert started.wait(200)
        threading.Timer(delay, process.kill).start()
        jobs.append((folder, process))
    for folder, process in jobs:
        process.join()
        assert process.exitcode == -signal.SIGKILL
        times = list(map(float, folder.with_suffix(".times").read_text().split()))
        steps, warned = read(folder)
        assert steps == tagged(1, len(steps))
        assert len(steps) >= sum(moment < times[-1] - 5 for moment in times)
        assert len(warned) == 1 and "killed" in warned[0]
    assert steps

    with Job(folder, tag=0.5) as restarted:  # The dead job's lock is gone, so this does not warn.
        restarted.meter.load_state_dict({**restarted.checkpoint(), "step": 1})
        restarted.run(2)
    assert read(folder)[0] == {1: 0, 2: 0.5, 3: 0.5}


def test_ctrl_c_ends_the_job_with_every_finished_step_written(tmp_path):
    script = """
import signal, sys
from tests.faults.job import Job
signal.signal(signal.SIGINT, signal.default_int_handler)
job = Job(sys.argv[1])
for _ in range(100_000):
    job.run(1)
    print(job.meter.step, flush=True)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], **pipes
    ) as job:
        printed = [job.stdout.readline() for _ in range(20)]
        job.send_signal(signal.SIGINT)
        finished, errors = len(printed + job.stdout.readlines()), job.stderr.read()
    # On Python 3.10, a job that has made a torch optimizer exits with 1, with or without gradmeter.
    assert job.returncode == -signal.SIGINT or (sys.version_info < (3, 11) and job.returncode == 1)
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert read(tmp_path) in [(tagged(1, finished), []), (tagged(1, finished + 1), [])]


def test_a_job_can_go_on_after_ctrl_c_in_any_function_of_a_step(tmp_path):
    """As in a notebook. Python handles signals when a function starts, so each start is tried in turn."""

    def interrupt(frame, event, argument):
        nonlocal calls_left
        if f"{os.sep}gradmeter{os.sep}" in frame.f_code.co_filename and not frame.f_code.co_flags & 0x20:
            calls_left -= 1  # Generators are left out: Python ignores what they raise while being closed.
            if calls_left == 0:
                raise KeyboardInterrupt

    finished, tracer = [], sys.gettrace()
    with Job(tmp_path, clip=1.0) as job:
        for position in range(1, 10_000):
            calls_left = position
            try:
                sys.settrace(interrupt)
                job.run(1)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            job.run(1)
            finished.append(job.meter.step)
    steps, warned = read(tmp_path)
    assert len(finished) > 50
    assert steps.keys() >= set(finished) and set(steps.values()) == {0} and not warned


def test_ctrl_c_ends_the_wait_for_a_stuck_sink_and_spares_the_folder(tmp_path):
    release = threading.Event()

    def stuck(step, row):
        release.wait()

    def interrupt_once_written():
        deadline = time.monotonic() + 60
        while not path.read_bytes().endswith(b"\xff" * 4 + bytes(4)) and time.monotonic() < deadline:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    job, path = Job([stuck, tmp_path]), tmp_path / "launch-000001.arrows"
    job.run(5)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.warns(UserWarning, match="stuck.* 5 steps"), pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt_once_written).start()
            job.meter.close()
    finally:
        signal.signal(signal.SIGINT, handler)
        release.set()
    assert read(tmp_path) == (tagged(1, 5), [])
