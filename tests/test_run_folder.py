import json
import shutil
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import gradmeter
from gradmeter._format import launch
from gradmeter._format.writer import Row, RunWriter

DESCRIPTION = {"parameters": [{"name": "w", "shape": [2], "layout": "plain"}]}


def rows(steps, scale=1.0):
    return [Row(step, ("loss", "grad/norm/w"), np.array([scale * step, -step])) for step in steps]


def write(folder, *batches):
    writer = RunWriter(folder, DESCRIPTION)
    for batch in batches:
        writer.write(batch)
    writer.close()


def series(folder, key="loss"):
    return dict(zip(*(column.tolist() for column in gradmeter.load(folder).series(key))))


def test_values_come_back_exactly(tmp_path):
    odd = Row(3, ('naïve, "key"', "loss"), np.array([np.inf, 0.1]), {"grad/spectrum/w": np.array([2.0, 1])})
    write(tmp_path, [*rows([1, 2]), odd])
    run = gradmeter.load(tmp_path)
    assert run.keys() == ["loss", "grad/norm/w", 'naïve, "key"']
    assert series(tmp_path) == {1: 1, 2: 2, 3: 0.1}
    assert run.spectrum("grad", "w", 3).tolist() == [2, 1]
    assert run.to_arrow("grad/*").to_pydict() == {
        "step": [1, 2],
        "key": ["grad/norm/w"] * 2,
        "value": [-1, -2],
    }
    assert run.to_arrow()["step"].to_pylist() == [1, 1, 2, 2, 3, 3]
    with pytest.raises(KeyError, match="closest are \\['loss'"):
        run.series("los")
    with pytest.raises(KeyError, match="step 2"):
        run.spectrum("grad", "w", 2)


@pytest.mark.parametrize("extent_bytes", [1, 3000, 1 << 20])
@pytest.mark.parametrize("seed", range(5))
def test_it_does_not_matter_how_steps_were_batched(tmp_path, monkeypatch, seed, extent_bytes):
    monkeypatch.setattr(launch, "_EXTENT_BYTES", extent_bytes)
    monkeypatch.setattr(launch, "_CACHE_BYTES", seed * 10_000)
    random, written = np.random.default_rng(seed), []
    for step in range(1, 41):
        keys = tuple(f"k{number}" for number in random.permutation(300)[: random.choice([1, 3, 300])])
        spectra = {"grad/spectrum/w": random.random(3)} if step % 7 == 0 else {}
        written.append(Row(step, keys, random.random(len(keys)), spectra))
    cuts = [0, *np.flatnonzero(random.random(40) < 0.7), 40]
    write(tmp_path, *(written[start:end] for start, end in pairwise(cuts)))
    run = gradmeter.load(tmp_path)
    keys = list(dict.fromkeys(key for row in written for key in row.keys))
    assert run.keys() == keys
    expected = [(row.step, k, own[k]) for row in written for own in [row.as_dict()] for k in keys if k in own]
    assert list(zip(*run.to_arrow().to_pydict().values())) == expected
    assert series(tmp_path, keys[0]) == {step: value for step, key, value in expected if key == keys[0]}
    assert run.spectrum("grad", "w", 14).tolist() == written[13].spectra["grad/spectrum/w"].tolist()


def test_pyarrow_alone_reads_a_launch(tmp_path):
    write(tmp_path, rows([1, 2]), rows([3]))
    with pa.ipc.open_stream(tmp_path / "launch-000001.arrows") as stream:
        table = stream.read_all().to_pylist()
    assert [row["value"] for row in table if row["key"] == "loss"] == [[1, 2], [3]]
    assert json.loads((tmp_path / "run.json").read_text())["version"] == 2


def test_a_later_launch_wins_from_its_first_step_and_rewrites_nothing(tmp_path):
    write(tmp_path, [*rows(range(1, 6)), Row(6, ("late",), np.ones(1))])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write(tmp_path, rows([3, 4], scale=10))
    write(tmp_path)
    assert series(tmp_path) == {1: 1, 2: 2, 3: 30, 4: 40}
    assert "late" not in gradmeter.load(tmp_path).keys()  # noqa: SIM118
    assert series(tmp_path / "launch-000001.arrows") == {step: step for step in range(1, 6)}
    assert all(path.read_bytes() == data for path, data in before.items())


def test_a_step_that_goes_back_starts_a_launch(tmp_path):
    write(tmp_path, rows([1, 2, 3]) + rows([2], scale=10), rows([3], scale=10))
    assert series(tmp_path) == {1: 1, 2: 20, 3: 30}


def test_a_growing_run_is_read_without_warning(tmp_path):
    writer = RunWriter(tmp_path, DESCRIPTION)
    run = gradmeter.load(tmp_path)
    assert run.keys() == []
    for step in (1, 2):
        writer.write(rows([step]))
        assert run.series("loss")[0].tolist() == list(range(1, step + 1))
    writer.close()


def test_an_open_run_follows_a_folder_that_is_made_anew(tmp_path):
    write(tmp_path / "run", rows([1, 2]))
    run = gradmeter.load(tmp_path / "run")
    assert run.series("loss")[1].tolist() == [1, 2]
    shutil.rmtree(tmp_path / "run")
    write(tmp_path / "run", rows([1, 2], scale=10), rows([3], scale=10))
    assert run.series("loss")[1].tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [(None, "no run.json"), ("[1]", "not gradmeter's"), ('{"format": "gradmeter", "version": 3}', "upgrade")],
)
def test_other_folders_are_refused(tmp_path, manifest, message):
    if manifest:
        (tmp_path / "run.json").write_text(manifest)
        with pytest.raises(ValueError, match=message):
            RunWriter(tmp_path, DESCRIPTION)
    with pytest.raises(ValueError, match=message):
        gradmeter.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="no run folder"):
        gradmeter.load(tmp_path / "missing")


def test_reading_needs_no_torch(tmp_path):
    write(tmp_path, rows([1]))
    code = "import sys, gradmeter; gradmeter.load(sys.argv[1]).keys(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
