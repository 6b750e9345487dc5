"""Stats and MatrixNorms in one process. tests/test_layouts.py has them on ranks."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradmeter
from gradmeter import attach, matrix_norms, track
from gradmeter._format.keys import MATRIX_METRICS, STATS
from gradmeter._kernels import TensorBatch, reference
from tests import layouts, oracles
from tests.oracles import assert_matrix_metrics
from tests.ranks import run_ranks
from tests.support import Idle, close, holding, wide, with_grad
from tests.versions import marking_muon


def of(numbers, source, subject, metrics=MATRIX_METRICS):
    return {metric: numbers[f"{source}/{metric}/{subject}"] for metric in metrics}


def measured(model, *trackers):
    with attach(model, optimizer := Idle(model.parameters()), track=trackers) as meter:
        optimizer.step()
    return meter.latest()


def with_spectrum(sigma, rows):
    left, right = (
        torch.linalg.qr(torch.randn(size, len(sigma), dtype=torch.float64)).Q for size in (rows, len(sigma))
    )
    return ((left * sigma) @ right.T).float()


SPECTRA = {
    "flat": torch.ones(200),
    "nearly flat": torch.linspace(1, 0.999, 200),
    "close pair": torch.cat(
        [torch.tensor([1, 0.9995]), torch.rand(198, generator=torch.Generator().manual_seed(0)) / 2]
    ),
    "decaying": torch.logspace(0, -5.9, 200),
    "vanishing": torch.logspace(0, -12, 200),
    "rank 7": torch.cat([torch.linspace(3, 1, 7), torch.zeros(193)]),
    "rank 1": torch.eye(200)[0],
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(("rows", "size"), [(200, 1.0), (900, 1e-22), (300, 1e20)])
def test_spectra_of_every_kind(spectrum, rows, size):
    matrix = with_spectrum(SPECTRA[spectrum].double() * size, rows)
    for metrics in ("all", ["rms_to_rms", "stable_rank", "spectral_norm"]):
        assert_matrix_metrics(matrix_norms(matrix, metrics), matrix)
        assert_matrix_metrics(matrix_norms(matrix, metrics, transpose=True), matrix.T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(), (1,), (6,), (1, 1), (1, 5), (7, 3), (70, 90), (2, 3, 4)])
def test_shapes_and_dtypes(dtype, shape):
    tensor = torch.randn(shape, dtype=dtype)
    for metrics in ("all", "spectral_norm"):
        assert_matrix_metrics(
            matrix_norms(tensor, metrics), tensor.flatten(0, -2) if tensor.ndim > 2 else tensor
        )


@pytest.mark.parametrize("shape", [(3, 2), (4,), (0, 3), (0,)])
def test_zero_empty_and_broken_tensors(kernel, shape):
    zero = dict.fromkeys(MATRIX_METRICS, 0) | {"condition_number": math.inf}
    assert matrix_norms(torch.zeros(shape)) == zero
    model = holding(zero=with_grad(torch.zeros(shape)), none=nn.Parameter(torch.ones(shape)))
    model.nan, model.inf = with_grad([[1.0, math.nan]]), with_grad([0.0, -math.inf])
    found = measured(model, track.Stats(), track.MatrixNorms("all", spectrum=True))
    for name in ("zero", "none"):
        assert of(found, "grad", name) == zero
        assert of(found, "grad", name, STATS) == dict.fromkeys(STATS, 0) | {"zero_fraction": int(all(shape))}
        assert found[f"update/ratio/{name}"] == 0
    for name in ("nan", "inf"):
        assert all(map(math.isnan, of(found, "grad", name).values()))
        assert of(found, "grad", name, STATS) == close(oracles.stats(getattr(model, name).grad))
    assert found["grad/nonfinite"] == 2


def test_orientation_comes_from_the_module():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(9, 4, sparse=True),
            "conv": nn.Conv2d(2, 5, 3),
            "up": nn.ConvTranspose1d(2, 5, 3),
        }
    )
    for name in ("stack", "odd", "flipped", "moe_experts"):
        model.register_parameter(name, nn.Parameter(torch.randn(2, 3, 5)))
    model.embed(torch.tensor([1, 1, 4])).square().sum().backward()
    found = measured(
        model, track.MatrixNorms("all", experts="stack", transpose=["flipped", "moe*"]), track.Stats()
    )
    expected = {
        "embed.weight": model.embed.weight.T,
        "conv.weight": model.conv.weight.flatten(1),
        "conv.bias": model.conv.bias,
        "up.weight": model.up.weight.transpose(0, 1).flatten(1),
        "stack[1]": model.stack[1],
        "odd": model.odd.flatten(0, 1),
        "flipped": model.flipped.flatten(0, 1).T,
        "moe_experts[0]": model.moe_experts[0].T,
    }
    for subject, matrix in expected.items():
        assert_matrix_metrics(of(found, "param", subject), matrix.detach(), subject)
    assert_matrix_metrics(of(found, "grad", "embed.weight"), model.embed.weight.grad.to_dense().T)
    assert of(found, "grad", "embed.weight", STATS) == close(oracles.stats(model.embed.weight.grad))


OPTIMIZERS = {
    "sgd": (lambda p: torch.optim.SGD(p, lr=0.1), 0),
    "adam": (lambda p: torch.optim.Adam(p, lr=0.1, weight_decay=0.5), 0),
    "adamw-fused": (lambda p: torch.optim.AdamW(p, lr=0.1, weight_decay=0.5, fused=True), 0.05),
    "muon": (lambda p: torch.optim.Muon(p, lr=0.1, weight_decay=0.5), 0.05),
}


@pytest.mark.parametrize("kind", marking_muon(OPTIMIZERS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_source_is_its_own_tensor(kernel, kind, dtype, monkeypatch):
    monkeypatch.setattr(reference, "_block_size", lambda device: 50)
    model, (make, decay) = nn.Linear(12, 9, bias=False, dtype=dtype), OPTIMIZERS[kind]
    state = {"sgd": [], "muon": ["momentum_buffer"]}.get(kind, ["exp_avg_sq"])
    sources, optimizer = ["grad", "update", "update_no_decay", "param", *state], make([model.weight])
    meter = attach(
        model, optimizer, clip=0.5, track=[track.Stats(sources, 3), track.MatrixNorms("all", sources, 3)]
    )
    for step in (1, 2, 3):
        model.weight.grad = torch.randn(9, 12, dtype=dtype)
        gradient, old = wide(model.weight.grad), wide(model.weight.detach())
        optimizer.step()
        assert ("param/rms" in meter.latest()) == (step != 2)
    new, found = wide(model.weight.detach()), meter.latest()
    tensors = [
        gradient,
        new - old,
        new - old + decay * old,
        new,
        *(optimizer.state[model.weight][key] for key in state),
    ]
    for source, tensor in zip(sources, tensors):
        expected = oracles.stats(tensor)
        assert of(found, source, "weight", STATS) == close(expected, 2e-7, 2e-7 * expected["rms"]), source
        assert_matrix_metrics(of(found, source, "weight"), tensor, source)
    assert found["update/ratio"] == close(((new - old).norm() / new.norm()).item())


def test_the_update_of_a_real_mixture_of_experts_includes_the_rate():
    job = layouts.single()
    meter = job.attach(optimizer := job.optimizer(lr=0.1), track=track.MatrixNorms("all"))
    job.backward(1)
    optimizer.step()
    for name, parameter in job.model.named_parameters():
        for subject, gradient in oracles.matrices_of(name, parameter.grad).items():
            assert_matrix_metrics(of(meter.latest(), "grad", subject), gradient, subject)
            assert meter.latest()[f"update/spectral_norm/{subject}"] == close(
                0.1 * oracles.matrix_metrics(gradient)["spectral_norm"], 1e-3
            )


@pytest.mark.filterwarnings("ignore")
def test_real_gradients_of_distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        nn.Module.__doc__, return_tensors="pt"
    ).input_ids
    model(tokens[:, :96], labels=tokens[:, :96]).loss.backward()
    chosen = ["*.wte.*", "*.wpe.*", "*.h.0.*"]
    found = measured(model, track.MatrixNorms("all", "grad", match=chosen))
    quick = measured(model, track.MatrixNorms(["rms_to_rms", "stable_rank"], "grad", match=chosen))
    checked = [(name, x.grad) for name, x in model.named_parameters() if f"grad/rank/{name}" in found]
    assert len(checked) == 14
    for name, gradient in checked:
        both = [of(found, "grad", name), of(quick, "grad", name, ["rms_to_rms", "stable_rank"])]
        assert_matrix_metrics(both[0], gradient.T if gradient.ndim == 2 else gradient, name)
        assert both[1] == close({metric: both[0][metric] for metric in both[1]}, 1e-5)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket.__name__, args))
        return function(*args, **(kwargs or {}))

    def matching(self, text):
        return [args for name, args in self.calls if text in name]


@pytest.mark.parametrize(
    ("metrics", "products", "decompositions"),
    [(["l1_to_rms", "rms_to_inf", "supremum"], False, 0), ("stable_rank", True, 0), ("all", True, 1)],
)
def test_only_what_the_metrics_need_is_computed(metrics, products, decompositions):
    matrix, state = torch.randn(40, 30), torch.get_rng_state()
    with Operators() as seen:
        matrix_norms(matrix, metrics)
    assert (bool(seen.matching("mm")), len(seen.matching("eigh") + seen.matching("svd"))) == (
        products,
        decompositions,
    )
    assert torch.equal(state, torch.get_rng_state())


def _work_and_traffic(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Embedding(4000, 8), *(nn.Linear(16, 16, bias=False) for _ in range(6)))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with Operators() as seen:
        measured(model, track.MatrixNorms("all", "param"))
    received = sum(args[0].nbytes for args in seen.matching("alltoall"))
    return sum(len(args[0]) for args in seen.matching("eigh")), received


def test_each_matrix_is_decomposed_once_and_a_tall_one_is_never_gathered():
    counts, received = zip(*run_ranks(2, _work_and_traffic))
    assert sorted(counts) == [3, 4] and 0 < max(received) < 4000 * 8 * 4 / 10


def test_gradient_statistics_and_norms_come_from_one_read(monkeypatch):
    model, read = holding(a=with_grad([3.0]), b=with_grad([4.0])), []
    for name in ("norms", "stats"):

        def noting(self, original=getattr(TensorBatch, name)):  # noqa: B008
            read.extend(tensor.item() for tensor in self.tensors if tensor is not None)
            return original(self)

        monkeypatch.setattr(TensorBatch, name, noting)
    found = measured(model, track.Stats("grad", match="b"))
    assert (sorted(read), found["grad/norm"], found["grad/rms"]) == ([3, 4], 5, 4)


def test_unknown_names_list_the_valid_ones():
    with pytest.raises(ValueError, match=r"'spectral'.*spectral_norm"):
        track.MatrixNorms(["rank", "spectral"])
    with pytest.raises(ValueError, match=r"'gradients'.*update_no_decay"):
        track.Stats("gradients")
    model = holding(w=with_grad([1.0]))
    attach(model, optimizer := Idle([model.w]), track=track.Stats("moment"))
    optimizer.state[model.w]["momentum"] = torch.ones(1)
    with pytest.raises(ValueError, match=r"'moment'.*state: momentum"):
        optimizer.step()


def test_rank_takes_another_cutoff():
    matrix = torch.diag(torch.tensor([1, 0.1, 0.001]))
    assert [gradmeter.matrix_norms(matrix, "rank", rank_rtol=rtol)["rank"] for rtol in (None, 0.01)] == [3, 2]
