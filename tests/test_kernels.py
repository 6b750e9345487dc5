import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import gradmeter
from gradmeter._kernels import TensorBatch, numba_kernel, numba_loops
from gradmeter._kernels.reference import Reference
from tests.support import close, oracle_norm, wide, with_grad

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def oracle_stats(tensor):
    x = wide(tensor).flatten()
    sizes = x.abs()
    found = [oracle_norm([x]), x.sum(), sizes.min(), sizes.max(), (x != 0).sum(), (~x.isfinite()).sum()]
    return [float(value) for value in found]


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_tensors_match_the_oracle(kernel, dtype):
    tensors = [(torch.randn(size) + 0.1).to(dtype) for size in (1, 127, 4096, 131_073, 1_200_001)]
    tensors[2][::3] = 0
    tensors += [tensors[3].clone(), tensors[3].clone()]
    tensors[-1][5000], tensors[-2][-1] = math.nan, -math.inf
    batch = TensorBatch(tensors, CPU)
    for p in (1, 2, 3, math.inf):
        assert batch.norms(p).tolist() == close([oracle_norm([tensor], p) for tensor in tensors], 1e-7)
    table = batch.stats()
    assert table.tolist() == [close(oracle_stats(tensor), 1e-7) for tensor in tensors]
    assert torch.equal(table[:-1, 0], batch.norms()[:-1])


def test_long_lists_of_mixed_tensors_keep_their_rows(kernel):
    makers = [
        lambda x: None,
        lambda x: torch.empty(0),
        lambda x: torch.tensor([x]),
        lambda x: torch.tensor([x], dtype=torch.float64),
        lambda x: torch.tensor([x, 7, 0, 7])[::2],
        lambda x: torch.tensor([-x * 1j]).conj().imag,
    ]
    choices = [2] * 300 + [0] * 600 + torch.randint(len(makers), (300,)).tolist() + [3] * 600
    batch = TensorBatch([makers[choice](float(row)) for row, choice in enumerate(choices)], CPU)
    assert batch.stats()[:, 1].tolist() == [row * (choice > 1) for row, choice in enumerate(choices)]
    assert len(batch._parts) == 3


def test_missing_and_empty_tensors_get_neutral_rows(kernel):
    batch = TensorBatch([None, torch.tensor([-2.0]), torch.empty(0, 3)], CPU)
    neutral = [0, 0, math.inf, 0, 0, 0]
    assert batch.stats().tolist() == [neutral, [2, -2, 2, 2, 1, 0], neutral]
    assert TensorBatch([], CPU).norms().shape == (0,)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("factor", [0.3, 1e-4, 2.0**-100, 1e-35, 1e-40])
def test_every_kernel_scales_to_the_same_bits(kernel, dtype, factor):
    """They are those of torch's own product in float32. The inputs include every half-precision value."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = bits.view(dtype) if dtype.itemsize == 2 else (bits.view(torch.bfloat16).double() / 3).to(dtype)
    factor, arithmetic = torch.tensor(factor, dtype=torch.float64), torch.promote_types(dtype, torch.float32)
    expected = (values.to(arithmetic) * factor.to(arithmetic)).to(dtype)
    one, each, rows = values.clone(), values.clone(), values.clone()
    TensorBatch([one], CPU).scale_(factor)
    TensorBatch([each], CPU).scale_(factor[None])
    TensorBatch([rows.view(4, -1)], CPU).scale_rows_(factor.repeat(4))
    for found in (one, each, rows):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_updates_match_the_oracle(kernel, dtype):
    old = [(torch.randn(shape) / 4 + 4).to(dtype) for shape in (1, (3, 5), 20_000, 300_001)]
    old.append(old[1].T)
    batch = TensorBatch([None, *(tensor.clone() for tensor in old)], CPU)
    before = batch.clone()
    for tensor in batch.tensors[1:]:
        tensor[::2] += (torch.randn(tensor[::2].shape) / 8).to(dtype)
    batch.tensors[3][17_000] = math.nan
    decays = torch.tensor([9, 0.5, 0, 0.25, 0.125, 1], dtype=torch.float64)
    tables = batch.update_stats(before, decays)
    for row, (new, earlier) in enumerate(zip(batch.tensors[1:], map(wide, old)), 1):
        sources = new, wide(new) - earlier, wide(new) - earlier + decays[row] * earlier
        assert tables[:, row].tolist() == [close(oracle_stats(source), 1e-7) for source in sources]
    assert tables[:, 0].tolist() == [[0, 0, math.inf, 0, 0, 0]] * 3
    torch.testing.assert_close(batch.update_stats(before), tables[:2], rtol=0, atol=0, equal_nan=True)


SPECIAL = [0.0, -0.0, 1.0, -0.5, 6e-8, -1e-40, 3e38, -65504.0, math.inf, -math.inf, math.nan]


@given(st.lists(st.lists(st.sampled_from(SPECIAL), min_size=1, max_size=4), min_size=1, max_size=4))
def test_the_torch_kernel_counts_special_values_as_the_oracle_does(lists):
    for dtype in DTYPES:
        tensors = [torch.tensor(values, dtype=torch.float64).to(dtype) for values in lists]
        table = Reference(tensors, list(map(len, lists))).stats().tolist()
        for row, tensor in zip(table, tensors):
            expected, rounding = (
                oracle_stats(tensor),
                1e-15 * wide(tensor).nan_to_num(0, 0, 0).abs().sum().item(),
            )
            assert row.pop(1) == close(expected.pop(1), abs=rounding)
            assert row == close(expected, 1e-12)


def test_rows_and_clamps(kernel):
    tensors = [torch.randn(3, 4), torch.randn(5, 2).T.bfloat16(), None, torch.randn(2, 2, 2)]
    present = [tensor for tensor in tensors if tensor is not None]
    batch, limits = TensorBatch(tensors, CPU), torch.tensor([0.5, 0.3, 1, math.inf], dtype=torch.float64)
    rows = torch.cat([wide(tensor).flatten(1).norm(dim=1) for tensor in present])
    assert batch.row_norms().tolist() == close(rows.tolist())
    batch.scale_rows_(2.0 ** torch.arange(7, dtype=torch.float64))
    assert batch.row_norms().tolist() == close((rows * 2.0 ** torch.arange(7)).tolist())
    predicted = batch.clamped_norms(limits)
    batch.clamp_(limits)
    assert predicted.tolist() == close([oracle_norm([tensor]) for tensor in tensors])
    assert tensors[0].abs().max() == 0.5


def test_the_number_of_threads_changes_no_bit():
    tensors, before, found = [torch.randn(3_000_000), torch.randn(999)], torch.get_num_threads(), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        found.append(TensorBatch(tensors, CPU).stats())
    torch.set_num_threads(before)
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_cpu_tensors_go_to_numba_by_default(monkeypatch):
    monkeypatch.delenv("GRADMETER_KERNEL", raising=False)
    ((_, chosen),) = TensorBatch([torch.ones(2, 3).T], CPU)._parts
    assert isinstance(chosen, numba_kernel.Kernel)
    monkeypatch.setenv("GRADMETER_KERNEL", "fast")
    with pytest.raises(ValueError, match="torch, numba"):
        TensorBatch([torch.ones(1)], CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [2, 3])
def test_no_gradient_is_copied(kernel, dtype, p):
    parameter = with_grad(torch.ones(2000, 2000, dtype=dtype))
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        gradmeter.clip_grad_norm_(parameter, 1, p)
    assert max(event.cpu_memory_usage for event in profile.events()) < parameter.grad.nbytes / 2


def test_the_torch_kernel_calls_no_operator_for_each_tensor(torch_kernel):
    def operators(count):
        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                called.append(function)
                return function(*args, **(kwargs or {}))

        parameters, called = [with_grad([3.0, 4.0]) for _ in range(count)], []
        with Counting():
            gradmeter.clip_grad_norm_(parameters, 1)
        return called

    assert operators(3) == operators(50)


def test_scaling_tells_autograd_that_the_tensor_changed(kernel):
    parameter = with_grad([3.0, 4.0])
    version = parameter.grad._version
    gradmeter.clip_grad_norm_(parameter, 1)
    assert parameter.grad._version > version


def python(code, **environment):
    environment = {**os.environ, "GRADMETER_KERNEL": "", **environment}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done


def test_forked_data_loader_workers_can_use_it_too():
    python("""
import torch, gradmeter
big = torch.ones(4_000_000)
class Norms(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index):
        torch.set_num_threads(2)
        return gradmeter.get_total_norm(big)
torch.set_num_threads(2)
assert gradmeter.get_total_norm(big) == 2000
for norm in torch.utils.data.DataLoader(Norms(), num_workers=2, multiprocessing_context="fork"):
    assert norm == 2000 == gradmeter.get_total_norm(big)
""")


def test_it_works_with_nowhere_to_cache(tmp_path):
    package = tmp_path / "gradmeter"
    shutil.copytree(Path(gradmeter.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "_kernels" / "__pycache__"
    blocked.touch()  # Even root can make no folder where a file is.
    code = (
        "import torch, gradmeter; print(gradmeter.get_total_norm(torch.ones(4)).item(), gradmeter.__file__)"
    )
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    done = python(code, PYTHONPATH=str(tmp_path), **homes)
    assert done.stdout.split() == ["2.0", str(package / "__init__.py")]
    assert "gradmeter" not in done.stderr


def test_no_two_versions_of_a_loop_share_a_cache_file_and_a_damaged_cache_is_passed_over(
    tmp_path, monkeypatch
):
    """Ranks that compiled for different dtypes at once could otherwise end up with each other's code."""

    def norms(*dtypes):
        monkeypatch.setattr(numba_loops.squares, "_versions", {})
        return TensorBatch([torch.tensor([3, 4], dtype=dtype) for dtype in dtypes], CPU).norms().tolist()

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}

    monkeypatch.delenv("GRADMETER_KERNEL", raising=False)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert norms(torch.float32, torch.bfloat16) == [5, 5]
    written = files()
    assert sorted(path.name[-6:] for path in written if path.suffix == ".nbc") == [".1.nbc"] * 2
    assert norms(torch.bfloat16, torch.float32) == [5, 5] and files() == written
    for path in written:
        path.write_bytes(path.read_bytes()[:40])
    assert norms(torch.float32) == [5]


def test_without_numba_it_warns_once_and_is_still_right():
    done = python("""
import sys, warnings, torch, gradmeter
sys.modules["numba"] = None
warnings.simplefilter("always")
print([gradmeter.get_total_norm(torch.ones(4)).item() for _ in range(3)])
""")
    assert done.stdout.strip() == "[2.0, 2.0, 2.0]"
    assert done.stderr.count("could not load its numba kernel") == 1
