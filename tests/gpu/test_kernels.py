import math

import torch

import gradmeter
from gradmeter._kernels import TensorBatch
from gradmeter._kernels.reference import Reference
from tests.gpu.device import (
    DEVICE,
    ON_GPU,
    Case,
    assert_close,
    needs_gpu,
    needs_triton,
    no_host_wait,
    parameter_with,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
CHUNK = 1 << 16


def on_device(tensors):
    return TensorBatch([tensor.to(DEVICE, copy=True) for tensor in tensors], DEVICE)


def row_of(tensor):
    x = tensor.double()
    sizes = x.abs()
    columns = (
        x.square().sum().sqrt(),
        x.sum(),
        sizes.min(),
        sizes.max(),
        (x != 0).sum(),
        (~x.isfinite()).sum(),
    )
    return [column.item() for column in columns]


def samples(dtype):
    """Sizes around a block and a chunk, zeros, the dtype's extremes, and values that are not finite."""
    sizes = [1, 1025, CHUNK + 3] + [CHUNK, 3_000_001, 70_000_000] * ON_GPU
    tensors = [(torch.randn(size) + 0.5).to(dtype) for size in sizes]
    tensors[1][::3] = 0
    limits = torch.finfo(torch.float32 if dtype == torch.float64 else dtype)
    odd = [limits.max] * 2, [limits.tiny / 4, -0.0], [1, -math.nan], [math.inf, 2], [math.nan, -math.inf, 0]
    return tensors + [torch.tensor(values, dtype=dtype) for values in odd]


class TestTorch(Case):
    def test_statistics_match_float64_and_the_reference(self):
        for dtype in DTYPES:
            with self.subTest(dtype=str(dtype)):
                tensors = samples(dtype)
                pieces = on_device(tensors)
                with no_host_wait():
                    table, norms = pieces.stats(), pieces.norms()
                assert_close(table, list(map(row_of, tensors)), 1e-10)
                assert_close(table, Reference(tensors).stats(), 1e-10)
                assert_close(norms, table[:, 0], rel=0)

    def test_other_norms(self):
        tensors = [torch.randn(1500), torch.tensor([-math.nan, 1]), torch.randn(3, 5).T.bfloat16()]
        pieces = on_device(tensors)
        for p in (1, 3, math.inf):
            with no_host_wait():
                norms = pieces.norms(p)
            assert_close(norms, [torch.linalg.vector_norm(x.double(), p) for x in tensors], 1e-10)

    def test_each_tensor_is_scaled_by_its_own_factor(self):
        for dtype in DTYPES:
            with self.subTest(dtype=str(dtype)):
                tensors = samples(dtype)
                factors = torch.linspace(0.1, 0.9, len(tensors), dtype=torch.float64)
                factors[0] = 1
                pieces, there = on_device(tensors), factors.to(DEVICE)
                with no_host_wait():
                    pieces.scale_(there)
                limits = torch.finfo(dtype)
                for found, tensor, factor in zip(pieces.tensors, tensors, factors):
                    margins = {"rtol": 1.01 * limits.eps, "atol": limits.tiny * limits.eps}
                    expected = tensor.double() * factor
                    torch.testing.assert_close(found.cpu().double(), expected, equal_nan=True, **margins)

    def test_a_factor_is_not_rounded_to_half_precision(self):
        for dtype in (torch.bfloat16, torch.float16):
            values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
            pieces = on_device([values])
            pieces.scale_(torch.tensor(0.3, dtype=torch.float64, device=DEVICE))
            assert_close(pieces.tensors[0], (values.float() * 0.3).to(dtype), rel=0)

    def test_views_are_measured_and_scaled_within_their_bounds(self):
        host = torch.randn(2 * CHUNK)
        spans = slice(1, CHUNK + 2), slice(CHUNK + 3, CHUNK + 9), slice(CHUNK + 10, None, 2)
        flat, half = host.to(DEVICE, copy=True), torch.tensor(0.5, dtype=torch.float64, device=DEVICE)
        pieces, version = (
            TensorBatch([None, *(flat[span] for span in spans), flat[:0]], DEVICE),
            flat._version,
        )
        with no_host_wait():
            norms = pieces.norms()
            pieces.scale_(half)
        assert_close(norms, [0, *(host[span].double().norm() for span in spans), 0], 1e-10)
        for span in spans:
            host[span] /= 2
        assert torch.equal(flat.cpu(), host)
        assert flat._version > version

    def test_clipping_follows_gradients_that_are_reallocated(self):
        parameters, kept = [parameter_with(torch.zeros(2, dtype=dtype)) for dtype in DTYPES[:2]], []
        for size in (1, 8, 2.0**70):
            for parameter, values in zip(parameters, ([3.0, 0.0], [0.0, 4.0])):
                kept.append(parameter.grad)  # So that the next one has another address.
                parameter.grad = size * torch.tensor(values, dtype=parameter.dtype, device=DEVICE)
            with no_host_wait():
                norm = gradmeter.clip_grad_norm_(parameters, 2.5)
            assert (norm.device, norm.dtype) == (DEVICE, torch.float32)
            assert_close(norm, 5 * size)
            assert_close(torch.cat([p.grad.double() for p in parameters]), [1.5, 0, 0, 2], 1e-6)

    def test_a_norm_that_is_not_finite_changes_nothing(self):
        parameters = [parameter_with(torch.tensor([value])) for value in (math.nan, 1.0)]
        for p in (2, math.inf):
            with no_host_wait():
                norm = gradmeter.clip_grad_norm_(parameters, 0.5, p)
            assert norm.isnan() and parameters[1].grad == 1

    @needs_gpu
    def test_no_gradient_is_copied(self):
        large = torch.ones(1 << 14, 1 << 15, device=DEVICE)
        for gradient in (large, large.T, large[:, ::2], large.view(torch.complex64)):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            TensorBatch([gradient], DEVICE).stats()
            assert torch.cuda.max_memory_allocated() - before < large.nbytes / 2

    @needs_gpu
    def test_more_entries_than_an_int32_counts(self):
        large = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device=DEVICE)
        large[0], large[-1] = 3, 4
        pieces = TensorBatch([large], DEVICE)
        pieces.scale_(torch.tensor(2.0, dtype=torch.float64, device=DEVICE))
        assert_close(pieces.stats(), [[10, 14, 0, 8, 2, 0]])

    @needs_gpu
    def test_other_streams_and_devices(self):
        for index in range(torch.cuda.device_count()):
            ones = torch.ones(10_000, device=torch.device("cuda", index))
            assert gradmeter.get_total_norm(ones) == 100
            with torch.cuda.stream(torch.cuda.Stream(index)):
                assert gradmeter.get_total_norm(ones) == 100


@needs_triton
class TestTriton(TestTorch):
    kernel = "triton"

    def test_one_launch_takes_all_tensors_of_a_dtype(self):
        from gradmeter._kernels import triton_kernel

        pieces = on_device([torch.ones(3, dtype=dtype) for dtype in DTYPES * 5])
        assert [type(kernel) for _, kernel in pieces._parts] == [triton_kernel.Kernel] * len(DTYPES)

    def test_tables_are_kept_until_an_address_changes(self):
        def tables(tensor):
            ((_, kernel),) = TensorBatch([tensor], DEVICE)._parts
            return kernel._tables()

        one, other = torch.ones(7, device=DEVICE), torch.ones(7, device=DEVICE)
        with no_host_wait():
            first, again, moved = tables(one), tables(one), tables(other)
        assert [a is b for a, b in zip(first, again)] == [True] * 4
        assert [a is b for a, b in zip(first, moved)] == [False, True, True, True]

    def test_where_a_tensor_lies_changes_no_bit(self):
        aligned = torch.randn(CHUNK, device=DEVICE)
        shifted = torch.cat([aligned[:1], aligned])[1:]
        first, second = TensorBatch([aligned, shifted], DEVICE).norms()
        assert first == second

    def test_merging_more_chunks_than_fit_a_block(self):
        from gradmeter._kernels import triton_programs

        chunks = torch.tensor([[4.0, -1, 2, 2, 1, 0]], dtype=torch.float64).repeat(2501, 1)
        chunks[-1] = torch.tensor([4.0, 0, 0.5, 7, 1, 1])
        merged = torch.empty(2, 6, dtype=torch.float64, device=DEVICE)
        starts = torch.tensor([0, 1, 2501], device=DEVICE)
        triton_programs.merge[(2,)](starts, chunks.to(DEVICE), merged, 2, True)
        assert merged.tolist() == [[2, -1, 2, 2, 1, 0], [100, -2499, 0.5, 7, 2500, 1]]
