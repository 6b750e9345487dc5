import math

import torch

import gradmeter
from gradmeter._kernels import TensorBatch
from gradmeter._kernels.reference import Reference
from tests.gpu.device import (
    DEVICE,
    INTERPRETED,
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


def scaled(tensor, factor):
    """The product that every kernel must give."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return (tensor.to(wide) * factor.to(wide)).to(tensor.dtype)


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
                batch = on_device(tensors)
                with no_host_wait():
                    table, norms = batch.stats(), batch.norms()
                assert_close(table, list(map(row_of, tensors)), 1e-10)
                assert_close(table, Reference(tensors, [x.numel() for x in tensors]).stats(), 1e-10)
                assert_close(norms, table[:, 0], rel=0)

    def test_other_norms(self):
        tensors = [torch.randn(1500), torch.tensor([-math.nan, 1]), torch.randn(3, 5).T.bfloat16()]
        batch = on_device(tensors)
        for p in (1, 3, math.inf):
            with no_host_wait():
                norms = batch.norms(p)
            assert_close(norms, [torch.linalg.vector_norm(x.double(), p) for x in tensors], 1e-10)

    def test_updates_match_float64(self):
        for dtype in DTYPES[:2]:
            old = [(torch.randn(shape) / 2 + 4).to(dtype) for shape in (2048, (3, 5), CHUNK + 3)]
            new = [x + (torch.randn(x.shape) / 8).to(dtype) for x in old]
            new[1][0], new[0][7] = old[1][0], math.inf
            decays = torch.tensor([0.25, 0, 0.5], dtype=torch.float64)
            batch, before, there = on_device(new), on_device(old).tensors, decays.to(DEVICE)
            with no_host_wait():
                tables = batch.update_stats(before, there)
            updates = [x.double() - y.double() for x, y in zip(new, old)]
            undecayed = [update + decay * y.double() for update, decay, y in zip(updates, decays, old)]
            assert_close(tables[:2], [list(map(row_of, own)) for own in (new, updates)], 1e-10)
            assert_close(tables[2], list(map(row_of, undecayed)))

    def test_old_weights_may_lie_otherwise_than_the_new(self):
        old = torch.tensor([[1.0, 2], [3, 4]], device=DEVICE).T
        batch = TensorBatch([None, torch.tensor([[1.0, 6], [6, 4]], device=DEVICE)], DEVICE)
        assert_close(batch.update_stats([None, old])[1], [[0, 0, math.inf, 0, 0, 0], [5, 7, 0, 4, 2, 0]])

    def test_copies_and_entries(self):
        tensors = [torch.randn(32, 64).bfloat16(), torch.randn(CHUNK + 3).bfloat16(), torch.randn(5, 8).T]
        indices = torch.stack([torch.randint(x.numel(), (40,)) for x in tensors])
        batch, there = on_device(tensors), indices.to(DEVICE)
        with no_host_wait():
            copies, entries, both = batch.clone(), batch.entries(there), batch.norms_and_entries(there)
            norms = batch.norms()
            batch.scale_(torch.zeros((), dtype=torch.float64, device=DEVICE))
        assert all(torch.equal(copy.cpu(), tensor) for copy, tensor in zip(copies, tensors))
        assert_close(entries, torch.stack([x.take(own).double() for x, own in zip(tensors, indices)]), 0)
        assert_close(both, torch.cat([norms[:, None], entries], 1), 0)

    def test_rows_are_measured_and_scaled(self):
        tensors = [torch.randn(2, CHUNK + 1), torch.randn(3, 1024), torch.randn(2, 2, 3).half()]
        factors = torch.linspace(0.3, 1, 7, dtype=torch.float64)
        batch, there = on_device(tensors), factors.to(DEVICE)
        with no_host_wait():
            norms = batch.row_norms()
            batch.scale_rows_(there)
        rows = [row for tensor in tensors for row in tensor]
        assert_close(norms, [row.double().norm() for row in rows], 1e-10)
        for found, row, factor in zip((row for x in batch.tensors for row in x), rows, factors):
            assert_close(found, scaled(row, factor), 0)

    def test_clamps(self):
        for dtype in DTYPES[:2]:
            tensors = [torch.randn(size).to(dtype) for size in (2048, 5, 7)]
            tensors[1][0] = math.nan
            limits = torch.tensor([0.3, 0.7, math.inf], dtype=torch.float64)
            batch, there = on_device(tensors), limits.to(DEVICE)
            with no_host_wait():
                norms = batch.clamped_norms(there)
                batch.clamp_(there)
            expected = [x.clamp(-limit, limit) for x, limit in zip(tensors, limits.tolist())]
            assert_close(norms, [x.double().norm() for x in expected], 1e-10)
            assert_close(torch.cat(batch.tensors), torch.cat(expected), 0)

    def test_each_tensor_is_scaled_by_its_own_factor_to_the_bit(self):
        for dtype in DTYPES:
            with self.subTest(dtype=str(dtype)):
                tensors = samples(dtype)
                factors = torch.linspace(0.1, 0.9, len(tensors), dtype=torch.float64)
                factors[0], factors[-5] = 1, 1e-40
                batch, there = on_device(tensors), factors.to(DEVICE)
                with no_host_wait():
                    batch.scale_(there)
                for found, tensor, factor in zip(batch.tensors, tensors, factors):
                    assert_close(found, scaled(tensor, factor), 0)

    def test_one_factor_scales_every_half_precision_value_to_the_bit(self):
        factor = torch.tensor(0.3, dtype=torch.float64)
        for dtype in (torch.bfloat16, torch.float16):
            values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
            tensors = [values, values[17_000], values.repeat(1 if INTERPRETED else 9)[1:]]
            batch = on_device(tensors)
            batch.scale_(factor.to(DEVICE))
            for found, tensor in zip(batch.tensors, tensors):
                assert_close(found, scaled(tensor, factor), 0)

    def test_views_are_measured_and_scaled_within_their_bounds(self):
        host = torch.randn(2 * CHUNK)
        spans = slice(1, CHUNK + 2), slice(CHUNK + 3, CHUNK + 9), slice(CHUNK + 10, None, 2)
        flat, half = host.to(DEVICE, copy=True), torch.tensor(0.5, dtype=torch.float64, device=DEVICE)
        batch, version = (
            TensorBatch([None, *(flat[span] for span in spans), flat[:0]], DEVICE),
            flat._version,
        )
        with no_host_wait():
            norms = batch.norms()
            batch.scale_(half)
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
        batch = TensorBatch([large], DEVICE)
        batch.scale_(torch.tensor(2.0, dtype=torch.float64, device=DEVICE))
        assert_close(batch.stats(), [[10, 14, 0, 8, 2, 0]])

    def test_a_graph_can_capture_the_clip(self):
        """With the gradients of the warm-up, and with new ones, for which no table has been uploaded."""
        parameters = [parameter_with(torch.ones(4, dtype=dtype)) for dtype in DTYPES[:2] * 2]
        parameters.append(torch.nn.Parameter(torch.ones(1, device=DEVICE)))
        gradmeter.clip_grad_norm_(parameters, 9.0)
        for _ in range(2):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                norm = gradmeter.clip_grad_norm_(parameters, 2.0)
            if ON_GPU:  # The stand-in runs what it captures at once.
                graph.replay()
            assert_close(norm, 4)
            assert_close(gradmeter.grad_norm(parameters), 2, 1e-6)
            kept = [parameter.grad for parameter in parameters[:-1]]
            for parameter, old in zip(parameters, kept):
                parameter.grad = torch.ones_like(old)

    def test_other_streams_and_devices(self):
        for index in range(torch.cuda.device_count()):
            ones = torch.ones(100, device=torch.device("cuda", index))
            assert gradmeter.get_total_norm(ones) == 10
            with torch.cuda.stream(torch.cuda.Stream(index)):
                assert gradmeter.get_total_norm(ones) == 10


@needs_triton
class TestTriton(TestTorch):
    kernel = ""

    def test_it_passes_its_trial(self):
        from gradmeter._kernels import trial, triton_kernel

        for dtype in DTYPES:
            trial.run(triton_kernel.Kernel, DEVICE, dtype)

    def test_one_launch_takes_all_tensors_of_a_dtype(self):
        from gradmeter._kernels import triton_kernel

        batch = on_device([torch.ones(3, dtype=dtype) for dtype in DTYPES * 5])
        assert [type(kernel) for _, kernel in batch._parts] == [triton_kernel.Kernel] * len(DTYPES)

    def test_where_a_tensor_lies_changes_no_bit(self):
        aligned = torch.randn(CHUNK, device=DEVICE)
        shifted = torch.cat([aligned[:1], aligned])[1:]
        first, second = TensorBatch([aligned, shifted], DEVICE).norms()
        assert first == second

    def test_merging_more_chunks_than_fit_a_block(self):
        from gradmeter._kernels import triton_kernel, triton_programs

        chunks = torch.tensor([[4.0, -1, 2, 2, 1, 0]], dtype=torch.float64).repeat(2501, 1)
        chunks[-1] = torch.tensor([4.0, 0, 0.5, 7, 1, 1])
        merged = torch.empty(2, 6, dtype=torch.float64, device=DEVICE)
        starts = torch.tensor([0, 1, 2501], device=DEVICE)
        arguments = starts, chunks.to(DEVICE), merged, 1
        triton_kernel.launch(triton_programs.merge_stats, (2, 1), DEVICE, *arguments)
        assert merged.tolist() == [[2, -1, 2, 2, 1, 0], [100, -2499, 0.5, 7, 2500, 1]]
