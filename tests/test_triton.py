"""The Triton kernel without a GPU: under Triton's interpreter, and through its compilers."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradmeter._kernels import TensorBatch, trial
from tests.versions import needs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")

ROOT = Path(__file__).parents[1]
TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# What `make test-gpu` must do without.
ABSENT = ["pytest", "hypothesis", "numba", "pyarrow", "plotly", "rich", "typer"]


@pytest.mark.parametrize("module", ["test_kernels", "test_meter"])
def test_the_gpu_tests_pass_under_the_interpreter_with_only_torch_and_triton(module):
    code = f"import sys, unittest; sys.modules.update(dict.fromkeys({ABSENT})); unittest.main(None)"
    warnings = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
    done = subprocess.run(
        [sys.executable, *warnings, "-c", code, f"tests.gpu.{module}.TestTriton"],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    ran, skipped = map(int, re.search(r"Ran (\d+) tests.*skipped=(\d+)", done.stderr, re.DOTALL).groups())
    assert ran > 2 * skipped


def compiling_for(name, monkeypatch):
    """Makes each launch only compile, by Triton's usual route, for that GPU. Returns what has been built."""
    import triton
    from triton.backends.compiler import GPUTarget

    from gradmeter._kernels import triton_kernel

    def build(program, grid, device, *arguments):
        kernel = program.warmup(*arguments, grid=grid, **triton_kernel.options(program))
        built[kernel.hash] = program, kernel.asm

    built = {}
    gpu = SimpleNamespace(
        get_current_device=lambda: name,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*TARGETS[name]),
    )
    driver = triton.runtime.driver
    monkeypatch.setattr(driver, "_active" if hasattr(driver, "_active") else "active", gpu)
    monkeypatch.setattr(triton_kernel, "launch", build)
    return built


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sm_80", torch.float16),
        ("sm_80", torch.float64),
        ("sm_90", torch.bfloat16),
        ("sm_90", torch.float32),
        pytest.param("gfx942", torch.bfloat16, marks=needs("triton", "3.5", "Building without ROCm")),
    ],
)
def test_the_trial_compiles_every_program_in_the_only_form_that_runs(name, dtype, monkeypatch):
    from gradmeter._kernels import triton_kernel, triton_programs

    built = compiling_for(name, monkeypatch)
    with pytest.raises(ArithmeticError):  # Nothing has run.
        trial.run(triton_kernel.Kernel, torch.device("cpu"), dtype)
    # Triton would compile anew for an argument of 1, a multiple of 16, or a pointer that is not aligned.
    kernel = triton_kernel.Kernel([torch.ones(16, dtype=dtype)], [16])
    kernel.scale_(torch.ones(2, dtype=torch.float64)[1])
    kernel.entries(torch.zeros(1, 16, dtype=torch.int64))
    defined = re.findall(r"@_program\ndef (\w+)", Path(triton_programs.__file__).read_text())
    twice = ["update_stats", "entries", "rewrite"]
    assert sorted(program.__name__ for program, _ in built.values()) == sorted(defined + twice)

    for program, code in built.values():
        assert code["hsaco" if name == "gfx942" else "cubin"].startswith(b"\x7fELF")
        assert not re.search(r"atomicrmw|cmpxchg|\batom\.", code["llir"])
        if ptx := code.get("ptx"):
            assert not re.search(r"(mul|add|sub|fma|cvt)\S*\.ftz", ptx), "small values would become zeros"
            if "chunk_tensors" in program.arg_names:
                assert re.search(r"ld\.global\.v[24]\.b(32|64)", ptx), "even chunks need wide loads"
            if "stats" in program.__name__:
                assert "abs.f64" not in ptx, "it would leave the sign of a NaN, which then sorts first"


def test_cpu_tensors_keep_their_own_kernel(monkeypatch):
    monkeypatch.setenv("GRADMETER_KERNEL", "triton")
    ((_, chosen),) = TensorBatch([torch.ones(3)], torch.device("cpu"))._parts
    assert type(chosen).__module__.endswith("numba_kernel")
