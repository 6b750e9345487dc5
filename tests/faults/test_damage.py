"""A run folder cut or damaged anywhere gives what is whole, with a warning, and never a wrong number."""

import json
import random

import pytest

from gradmeter._format.files import RunFolderError
from tests.faults.job import Job, read, tagged


@pytest.fixture
def launch(tmp_path):
    """A file of three batches of two steps, and where its schema and each batch end."""
    path, ends = tmp_path / "launch-000001.arrows", []
    with Job(tmp_path) as job:
        for _ in range(3):
            ends.append(path.stat().st_size)
            job.run(2)
            job.checkpoint()
        ends.append(path.stat().st_size)
    return path, path.read_bytes(), ends


def read_as(path, data):
    path.unlink()  # Some file systems flush to the disk when a file is overwritten.
    path.write_bytes(data)
    steps, warned = read(path.parent)
    assert steps.items() <= tagged(1, 6).items()
    assert warned or len(steps) == 6
    return steps.keys(), warned


def untouched(ends, start, stop):
    """The steps whose batches have no byte in `start:stop`."""
    return {step for step in range(1, 7) if stop <= ends[(step - 1) // 2] or start >= ends[(step + 1) // 2]}


def test_a_cut_at_every_byte(launch):
    path, whole, ends = launch
    for at in range(len(whole)):
        steps, warned = read_as(path, whole[:at])
        assert steps == untouched(ends, at, len(whole)) and warned


def test_a_wrong_bit_in_every_byte(launch):
    path, whole, ends = launch
    choose = random.Random(0)
    for at in range(len(whole)):
        steps, _ = read_as(path, whole[:at] + bytes([whole[at] ^ 1 << choose.randrange(8)]) + whole[at + 1 :])
        assert steps >= untouched(ends, at, at + 1)


def test_fuzzed_stretches(launch):
    """Overwritten, zeroed, removed, inserted, or replaced by another part of the file."""
    path, whole, ends = launch
    choose = random.Random(0)
    for _ in range(1000):
        start, size = choose.randrange(len(whole)), choose.choice([1, 4, 8, 50, 512, 5000])
        stop = start + choose.choice([0, size, choose.randrange(size)])
        elsewhere = whole[choose.randrange(len(whole)) :][: min(size, 200)]
        new = choose.choice([b"", bytes(size), b"\xff" * min(size, 50), choose.randbytes(size), elsewhere])
        steps, _ = read_as(path, whole[:start] + new + whole[stop:])
        assert steps >= untouched(ends, start, stop)


def test_a_batch_that_is_missing_whole_is_noticed(launch):
    path, whole, ends = launch
    assert read_as(path, whole[: ends[1]] + whole[ends[2] :])[0] == {1, 2, 5, 6}


def test_a_repeated_batch_is_read_once(launch):
    path, whole, ends = launch
    for data in (whole[: ends[2]] + whole[ends[1] :], whole + whole):
        steps, warned = read_as(path, data)
        assert len(steps) == 6 and warned


def test_a_launch_that_cannot_be_opened_leaves_the_others(launch, tmp_path):
    (tmp_path / "launch-000002.arrows").mkdir()
    steps, (warning,) = read(tmp_path)
    assert steps == tagged(1, 6) and "launch-000002.arrows can't be read" in warning


def test_damage_to_the_manifest_loses_no_number(launch, tmp_path):
    path, choose = tmp_path / "run.json", random.Random(0)
    whole = path.read_bytes()
    for at in [*range(50), *choose.sample(range(len(whole)), 100)]:
        for data in (whole[:at], whole[:at] + choose.randbytes(1) + whole[at + 1 :]):
            path.unlink()
            path.write_bytes(data)
            try:
                steps, warned = read(tmp_path)
            except RunFolderError:  # A version that has become a later one is believed.
                assert json.loads(data)["version"] > 2
            else:
                assert steps == tagged(1, 6) and (warned or json.loads(data))
    path.unlink()
    steps, (warning,) = read(tmp_path)
    assert steps == tagged(1, 6) and "missing or damaged" in warning
