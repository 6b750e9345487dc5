import torch

import gradmeter
from examples import parallel_muon, plain_loop
from tests.ranks import run_ranks
from tests.versions import needs_muon


def test_the_plain_loop_learns_and_resumes_exactly(tmp_path, capsys):
    for name, stops in (("whole", [60]), ("broken", [30, 60])):
        for stop in stops:
            plain_loop.main(tmp_path / name, stop)
    whole, broken = (gradmeter.load(tmp_path / name) for name in ("whole", "broken"))
    assert whole.to_arrow().equals(broken.to_arrow())
    losses = whole.series("loss")[1]
    assert losses[-1] < losses[0] / 3 and "step 60" in capsys.readouterr().out


def _parallel(rank, folder):
    parallel_muon.train(folder, 4)


@needs_muon
def test_three_kinds_of_parallelism_with_two_optimizers(tmp_path):
    run_ranks(8, _parallel, tmp_path, seconds=280)
    run = gradmeter.load(tmp_path)
    losses = run.series("loss")[1]
    assert len(losses) == 4 and losses[-1] < losses[0]
    each = torch.tensor([run.series(key)[1][0] for key in run.keys() if key.startswith("grad/norm/")])  # noqa: SIM118
    assert len(each) == 12 and torch.isclose(each.norm(), torch.tensor(run.series("grad/norm")[1][0]))
    update, raw = (
        run.series(f"{x}/condition_number/blocks.1.up.weight")[1][0] for x in ("update_no_decay", "grad")
    )
    assert update < raw / 3  # Muon evens out the singular values.
