"""No step that was logged goes out of sight without a word."""

import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gradmeter
from gradmeter import log
from gradmeter._format.writer import Row, RunWriter
from gradmeter.log import _worker
from tests.analysis.conftest import cli  # noqa: F401
from tests.analysis.runs import Sketch, eventful
from tests.faults.job import Job, read, tagged

ROOT = Path(__file__).parents[2]


def launch(folder, norms, batch=100):
    writer = RunWriter(folder, {})
    rows = [Row(step, ("grad/norm",), np.array([float(norm)])) for step, norm in norms.items()]
    for start in range(0, len(rows), batch):
        writer.write(rows[start : start + batch])
    writer.close()


def norms_in(folder):
    return dict(zip(*(column.tolist() for column in gradmeter.load(folder).series("grad/norm"))))


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize(
    ("false_start", "resumed"),
    [
        ({1: 0}, range(31, 41)),
        ({1: 0}, [31]),
        ({1: 0}, []),
        ({1: 7, 2: 7, 3: 7}, range(21, 41)),
        ({1: 0}, [40, 50]),
    ],
)
def test_steps_taken_before_a_checkpoint_was_loaded_replace_nothing(tmp_path, false_start, resumed, batch):
    launch(tmp_path, tagged(1, 30, 1))
    launch(tmp_path, false_start | dict.fromkeys(resumed, 2), batch)
    assert norms_in(tmp_path) == tagged(1, 30, 1) | dict.fromkeys(resumed, 2)


@pytest.mark.parametrize("again", [{1: 0, 2: 2, 3: 2}, {1: 2, 10: 2}, {1: 0, 10: 2, 20: 2}])
def test_a_run_that_starts_again_is_no_resume(tmp_path, again):
    launch(tmp_path, tagged(1, 30, 1))
    launch(tmp_path, again)
    assert norms_in(tmp_path) == again


def test_a_restart_with_no_state_is_warned_of_and_step_mends_it(tmp_path):
    with Job(tmp_path) as job:
        job.run(20)
    with Job(tmp_path, step=20) as job:
        job.run(5)
    assert read(tmp_path) == (tagged(1, 25), [])
    with pytest.warns(UserWarning, match="already holds a run.*step=") as caught, Job(tmp_path) as job:
        job.run(5)
    assert len(caught) == 1


def test_commands_say_which_steps_a_rollback_replaced(cli, tmp_path):  # noqa: F811
    folder = Sketch().write(eventful().write(tmp_path / "run"), first=150)
    first = folder / "launch-000001.arrows"
    remark = f"replaced steps 150 to 300. To see what happened in them, run: gradmeter diagnose {first}"
    for command in (["diagnose"], ["diagnose", "--json"], ["show"], ["report"], ["compare", folder]):
        result = cli(*command, folder)
        assert remark in result.out + result.err
    assert remark in cli("export", folder, tmp_path / "out.csv").err
    assert remark in (folder / "report.html").read_text()
    assert "spike  Step 173" in cli("diagnose", first).out


@pytest.mark.parametrize("url", ["s3://bucket/x", "gs://bucket/x.csv", Path("s3://bucket/x")])
def test_a_url_is_refused(cli, tmp_path, monkeypatch, url):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    for make in (Job, log.Jsonl, gradmeter.load):
        with pytest.raises(ValueError, match="is a URL"):
            make(url)
    assert "is a URL" in cli("report", Sketch(5).write(tmp_path / "run"), "--output", url).err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_files_that_are_deleted_in_mid_run_are_made_anew(tmp_path):
    lines = tmp_path / "all" / "run.jsonl"
    with (
        pytest.warns(UserWarning, match="was deleted") as caught,
        Job([tmp_path / "all", log.Jsonl(lines)]) as job,
    ):
        job.run(3)
        job.checkpoint()
        shutil.rmtree(tmp_path / "all")
        job.run(2)
    assert len(caught) == 2
    assert read(tmp_path / "all") == (tagged(4, 5), [])
    assert [json.loads(line)["step"] for line in lines.read_text().splitlines()] == [4, 5]


@pytest.mark.parametrize("loss", [np.nan, 1e9])
def test_an_alarming_step_does_not_wait_for_others_to_gather(tmp_path, monkeypatch, loss):
    monkeypatch.setattr(log.Folder, "_patience", 3600)
    with Job(tmp_path) as job:
        job.run(3)
        job.meter.record(loss=loss)
        job.run(1)
        run, deadline = gradmeter.load(tmp_path), time.monotonic() + 60
        while not run.keys() and time.monotonic() < deadline:
            time.sleep(0.02)
        assert run.series("loss")[0].tolist() == [1, 2, 3, 4]


def test_a_folder_that_pauses_is_waited_for(tmp_path, monkeypatch):
    write = RunWriter.write
    monkeypatch.setattr(_worker, "STALL_SECONDS", 1.0)
    monkeypatch.setattr(RunWriter, "write", lambda *arguments: (time.sleep(1.5), write(*arguments)))
    with Job(tmp_path) as job:
        job.run(3)
    assert read(tmp_path) == (tagged(1, 3), [])


def test_a_job_that_has_failed_gives_slow_sinks_one_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(_worker, "STALL_SECONDS", 1.0)
    seen, release = [], threading.Event()

    def slow(step, row):
        release.wait(0.5)
        seen.append(step)

    with (
        pytest.warns(UserWarning, match="can't keep up"),
        pytest.raises(OSError),
        Job([slow, tmp_path]) as job,
    ):
        job.run(200)
        raise OSError
    release.set()
    assert len(seen) < 100
    assert read(tmp_path) == (tagged(1, 200), [])


def test_a_checkpoint_waits_for_the_log_again_once_an_error_has_passed(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    with pytest.warns(UserWarning, match="No space"), Job(tmp_path) as job:
        with monkeypatch.context() as patch:
            patch.setattr(RunWriter, "write", full)
            job.run(2)
            job.checkpoint()
        job.run(2)
        job.checkpoint()
        assert read(tmp_path) == (tagged(3, 4), [])


def test_console_leaves_the_exit_status_alone_when_its_pipe_is_closed_or_full(tmp_path):
    script = """
import os, sys
from gradmeter import log
from gradmeter.log import _worker
from tests.faults.job import Job
_worker.STALL_SECONDS = 0.5
for is_closed in (True, False):
    reading, writing = os.pipe()
    os.dup2(writing, 1)
    if is_closed:
        os.close(reading)
    with Job([log.Console(), sys.argv[1] + str(is_closed)]) as job:
        job.run(30, **{f"key{number}": 1 for number in range(1000)})
assert "pandas" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "run"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "BrokenPipeError" in done.stderr and "can't keep up" in done.stderr


def test_a_recorded_key_is_listed_whatever_it_looks_like(tmp_path):
    with Job(tmp_path / "new") as job:
        job.run(1, **{"val/spectrum/x": 2})
    writer = RunWriter(
        tmp_path / "old", {"parameters": [{"name": "w"}]}
    )  # As the first release described runs.
    writer.write([Row(1, ("val/spectrum/x",), np.array([2.0]), {"exp_avg/spectrum/w": np.ones(2)})])
    writer.close()
    assert "val/spectrum/x" in gradmeter.load(tmp_path / "new").keys()  # noqa: SIM118
    assert gradmeter.load(tmp_path / "old").keys() == ["val/spectrum/x"]


def test_keys_that_match_nothing_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match=r"no key matches keys=\['grad_norm'\]"):  # noqa: SIM117
        with Job(log.Jsonl(tmp_path / "a.jsonl", keys="grad_norm")) as job:
            job.run(2)


@pytest.fixture
def slow_run(tmp_path):
    """A batch for each step, of 2,000 keys and on every tenth step 4,000. Also where each batch ends."""
    keys = tuple(f"grad/norm/model.layers.{number // 10}.part{number % 10}.weight" for number in range(4000))
    values, writer, ends = np.random.default_rng(0).random((100, 4000)), RunWriter(tmp_path, {}), []
    for step, own in enumerate(values, 1):
        count = 2000 if step % 10 else 4000
        writer.write([Row(step, keys[:count], own[:count])])
        ends.append((tmp_path / "launch-000001.arrows").stat().st_size)
    writer.close()
    return keys, values, ends


def test_slow_steps_do_not_repeat_their_keys(tmp_path, slow_run, monkeypatch):
    keys, values, ends = slow_run
    assert ends[-1] < 8.8 * (90 * 2000 + 10 * 4000)
    monkeypatch.setattr("gradmeter._format.launch._CACHE_BYTES", 1 << 20)
    run = gradmeter.load(tmp_path)
    assert run.series(keys[7])[1].tolist() == values[:, 7].tolist()
    assert run.series(keys[-1])[1].tolist() == values[9::10, -1].tolist()
    manual = (ROOT / "docs" / "run-format.md").read_text()
    exec(manual.partition("```python\n")[2].partition("```")[0], example := {})
    assert list(example["read_series"](tmp_path, keys[7]).values()) == values[:, 7].tolist()


@pytest.mark.parametrize(("damaged", "lost"), [([0], {1}), ([1], {2}), ([9, 19], set(range(10, 101, 10)))])
def test_damage_to_a_batch_that_names_keys(tmp_path, slow_run, damaged, lost):
    keys, _, ends = slow_run
    data = bytearray((path := tmp_path / "launch-000001.arrows").read_bytes())
    for batch in damaged:
        data[ends[batch] - 100] ^= 1
    path.write_bytes(data)
    with pytest.warns(UserWarning, match="damaged"):
        assert set(gradmeter.load(tmp_path).series(keys[0])[0].tolist()) == set(range(1, 101)) - lost
