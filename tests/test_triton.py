"""The Triton kernel without a GPU: under Triton's interpreter, and through its compilers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradmeter._kernels import TensorBatch, choice

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")

ROOT = Path(__file__).parents[1]
TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# What `make test-gpu` must do without.
ABSENT = ["pytest", "hypothesis", "numba", "pyarrow", "plotly", "rich", "typer"]


def test_the_gpu_tests_pass_under_the_interpreter_with_only_torch_and_triton():
    cases = ["tests.gpu.test_kernels.TestTriton", "tests.gpu.test_meter.TestTriton"]
    code = f"import sys, unittest; sys.modules.update(dict.fromkeys({ABSENT})); unittest.main(None)"
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-W", "error::RuntimeWarning", "-c", code, *cases],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    ran, skipped = map(int, re.search(r"Ran (\d+) tests.*skipped=(\d+)", done.stderr, re.DOTALL).groups())
    assert ran > 2 * skipped


def variants():
    """Every program that the kernel can launch, with its constants."""
    from gradmeter._kernels import triton_programs
    from gradmeter._kernels.triton_kernel import DTYPES

    modes = [{"P": 1, "STATS": False}, {"P": 2, "STATS": False}, {"P": 2, "STATS": True}]
    yield from ((triton_programs.merge, mode) for mode in modes)
    for dtype in DTYPES.values():
        yield triton_programs.scale, {"DTYPE": dtype}
        yield from ((triton_programs.measure, {"DTYPE": dtype, **mode}) for mode in modes)


@pytest.mark.parametrize("name", TARGETS)
def test_every_program_compiles(name):
    import triton
    from triton.backends.compiler import GPUTarget

    types = {"out": "*fp64", "chunks": "*fp64", "factors": "*fp64", "stride": "i32"}
    for program, constants in variants():
        signature = {x: "constexpr" if x in constants else types.get(x, "*i64") for x in program.arg_names}
        source = triton.compiler.ASTSource(program, signature, constants)
        built = triton.compile(source, GPUTarget(*TARGETS[name])).asm
        assert built["hsaco" if name == "gfx942" else "cubin"].startswith(b"\x7fELF")
        assert not re.search(r"atomicrmw|cmpxchg|\batom\.", built["llir"])
        if "ptx" in built and "DTYPE" in constants:
            assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", built["ptx"]), "whole chunks need wide loads"
        if "ptx" in built and constants.get("STATS"):
            assert "abs.f64" not in built["ptx"], "it would leave the sign of a NaN, which then sorts first"


def test_it_is_used_only_when_asked_for(monkeypatch):
    monkeypatch.delenv("GRADMETER_KERNEL", raising=False)
    assert choice.fast_kernel(torch.device("cuda", 0), torch.float32) is None


def test_cpu_tensors_keep_their_own_kernel(monkeypatch):
    monkeypatch.setenv("GRADMETER_KERNEL", "triton")
    ((_, chosen),) = TensorBatch([torch.ones(3)], torch.device("cpu"))._parts
    assert type(chosen).__module__.endswith("numba_kernel")
