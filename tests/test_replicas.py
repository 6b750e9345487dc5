"""What is measured among replicas with all-reduces alone: `Drift`'s votes, and whole matrices."""

import random
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn

import gradmeter
from gradmeter import track
from tests.ranks import run_ranks
from tests.support import Idle, close, holding, with_grad

RANKS = 4


def drift_keys(model, optimizer, meter, values):
    with torch.no_grad():
        for parameter, value in zip(model.parameters(), values):
            parameter.fill_(value)
            parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return {key: value for key, value in meter.latest().items() if key.startswith("drift")}


def any_pattern_of_replicas_is_judged_as_by_counting(rank):
    model, draw = nn.ParameterList(torch.zeros(2) for _ in range(3)), random.Random(0)
    optimizer = Idle(model.parameters())
    with gradmeter.attach(model, optimizer, track=track.Drift("param", every=1)) as meter:
        for _ in range(30):
            held = [draw.choices([0.0, -1.5, 7.0], [6, 1, 1], k=RANKS) for _ in model]
            differing = [f"drift/param/{name}" for name, own in enumerate(held) if len(set(own)) > 1]
            outvoted = [
                f"drift/outvoted/rank:{other}"
                for own in held
                for usual, count in Counter(own).most_common(1)
                for other, value in enumerate(own)
                if 2 * count > RANKS and value != usual
            ]
            expected = {"drift/count": len(differing), **dict.fromkeys(differing + outvoted, 1)}
            assert drift_keys(model, optimizer, meter, [own[rank] for own in held]) == expected


def a_shard_is_compared_only_with_its_own_replicas(rank):
    model = nn.ParameterList([torch.zeros(2)])
    gradmeter.mark_sharded(model[0], dist.new_subgroups(2)[0])
    optimizer = Idle(model.parameters())
    with gradmeter.attach(model, optimizer, track=track.Drift("param", every=1)) as meter:
        assert drift_keys(model, optimizer, meter, [rank % 2]) == {"drift/count": 0}
        assert drift_keys(model, optimizer, meter, [rank == 3]) == {"drift/count": 1, "drift/param/0": 1}


def a_matrix_is_measured_by_a_rank_that_has_it(rank):
    model = holding(**{f"w{i}": with_grad(torch.diag(torch.tensor([i + 2.0, 1]))) for i in range(RANKS + 1)})
    for number, parameter in enumerate(model.parameters()):
        if number != RANKS - 1 - rank:  # No rank has the last one.
            parameter.grad = None
    optimizer = Idle(model.parameters())
    with gradmeter.attach(model, optimizer, track=track.MatrixNorms("spectral_norm", "grad")) as meter:
        optimizer.step()
        found = [meter.latest()[f"grad/spectral_norm/w{i}"] for i in range(RANKS + 1)]
    assert found == close([2, 3, 4, 5, 0], 1e-5)


def on_four_ranks(rank):
    any_pattern_of_replicas_is_judged_as_by_counting(rank)
    a_shard_is_compared_only_with_its_own_replicas(rank)
    a_matrix_is_measured_by_a_rank_that_has_it(rank)


def test_on_four_ranks():
    run_ranks(RANKS, on_four_ranks)
