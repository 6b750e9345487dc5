"""The Triton kernel without a GPU: under Triton's interpreter, and through its compilers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradmeter._kernels import TensorBatch, trial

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


def launched_by_the_trial(dtype, monkeypatch):
    """Each program with the types and constants of its arguments. Nothing runs."""
    from triton.runtime.jit import mangle_type

    from gradmeter._kernels import triton_kernel

    def note(program, grid, device, *arguments):
        pairs = list(zip(program.arg_names, arguments, strict=True))
        signature = {name: "constexpr" if name.isupper() else mangle_type(x) for name, x in pairs}
        constants = {name: x for name, x in pairs if name.isupper()}
        found[program.__name__, str(constants), str(signature)] = program, signature, constants

    found = {}
    monkeypatch.setattr(triton_kernel, "launch", note)
    with pytest.raises(ArithmeticError):
        trial.run(triton_kernel.Kernel, torch.device("cpu"), dtype)
    return list(found.values())


def test_the_trial_launches_every_program(monkeypatch):
    from gradmeter._kernels import triton_programs

    names = [program.__name__ for program, _, _ in launched_by_the_trial(torch.float32, monkeypatch)]
    defined = re.findall(r"@_program\ndef (\w+)", Path(triton_programs.__file__).read_text())
    assert sorted(names) == sorted([*defined, "update_stats", "entries", "rewrite"])  # These have two forms.


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sm_80", torch.float16),
        ("sm_80", torch.float64),
        ("sm_90", torch.bfloat16),
        ("sm_90", torch.float32),
        ("gfx942", torch.bfloat16),
    ],
)
def test_every_program_compiles(name, dtype, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from gradmeter._kernels.triton_kernel import options

    for program, signature, constants in launched_by_the_trial(dtype, monkeypatch):
        source = triton.compiler.ASTSource(program, signature, constants)
        built = triton.compile(source, GPUTarget(*TARGETS[name]), options(program)).asm
        assert built["hsaco" if name == "gfx942" else "cubin"].startswith(b"\x7fELF")
        assert not re.search(r"atomicrmw|cmpxchg|\batom\.", built["llir"])
        if ptx := built.get("ptx"):
            assert not re.search(r"(mul|add|sub|fma|cvt)\S*\.ftz", ptx), "small values would become zeros"
            if "chunk_tensors" in signature:
                assert re.search(r"ld\.global\.v[24]\.b(32|64)", ptx), "even chunks need wide loads"
            if "stats" in program.__name__:
                assert "abs.f64" not in ptx, "it would leave the sign of a NaN, which then sorts first"


def test_cpu_tensors_keep_their_own_kernel(monkeypatch):
    monkeypatch.setenv("GRADMETER_KERNEL", "triton")
    ((_, chosen),) = TensorBatch([torch.ones(3)], torch.device("cpu"))._parts
    assert type(chosen).__module__.endswith("numba_kernel")
