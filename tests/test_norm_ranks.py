"""The plain functions on real ranks, with gradients that are set by hand."""

import copy
import io
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import gradmeter
from gradmeter import clip_grad_norm_, get_total_norm, grad_norm, mark_replicated, mark_sharded
from gradmeter._collectives import travel_device
from gradmeter._layout.axis import Axis
from tests.ranks import counting_collectives, run_ranks
from tests.support import Idle, close, holding, host_reads, oracle_norm, whole, with_grad

ORDERS = [0.5, 1, 2, 3, math.inf]
CASES = []


def on(*counts):
    def register(function):
        CASES.extend(pytest.param(function, count, id=f"{function.__name__}-{count}") for count in counts)
        return function

    return register


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def grid():
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("dp", "tp"))


def spread(values, mesh, *placements):
    return with_grad(distribute_tensor(torch.as_tensor(values), mesh, placements, src_data_rank=None))


def pending(values, mesh, *placements):
    """A parameter that is copied wherever its gradient is still to be summed."""
    gradient = DTensor.from_local(torch.as_tensor(values), mesh, placements)
    settled = [Replicate() if way.is_partial() else way for way in placements]
    parameter = nn.Parameter(
        distribute_tensor(torch.zeros(gradient.shape, dtype=gradient.dtype), mesh, settled)
    )
    parameter.grad = gradient
    return parameter


def check(parameters, wholes, collectives=None, **options):
    """For each order, every rank gets the oracle's norm, and the same bits. The meter agrees."""
    for p in ORDERS:
        with counting_collectives() as ran:
            norm = grad_norm(parameters, p, **options)
        assert type(norm) is torch.Tensor and norm.shape == ()
        assert norm.item() == close(oracle_norm(map(torch.as_tensor, wholes), p))
        assert collectives is None or sorted(ran) == collectives
        everyone = [torch.empty_like(norm) for _ in range(dist.get_world_size())]
        dist.all_gather(everyone, norm)
        assert len({repr(x.item()) for x in everyone}) == 1
    stage = dist.get_rank(options["pipeline"]) if options else 0
    model = holding(**{f"p{stage}_{i}": parameter for i, parameter in enumerate(parameters)})
    optimizer = Idle([{"params": parameters}])
    with gradmeter.attach(model, optimizer, **options) as meter:
        optimizer.step()
    assert meter.grad_norm.item() == close(oracle_norm(map(torch.as_tensor, wholes)))


@on(2, 3)
def shards(rank):
    parameter = spread([3.0, 4.0], line(), Shard(0))
    check([parameter], [[3.0, 4.0]], [dist.get_world_size()])
    assert get_total_norm([parameter.grad]).item() == 5
    assert clip_grad_norm_(parameter, 1).item() == 5
    assert whole(parameter.grad).tolist() == close([0.6, 0.8], 1e-6)


@on(2)
def copies_need_no_collective(rank):
    for parameter in (with_grad([0.8]), spread([0.8], line(), Replicate())):
        check([parameter], [[0.8]], [])
        clip_grad_norm_(parameter, 1)
        assert torch.equal(whole(parameter.grad), torch.tensor([0.8]))


@on(4, 6)
def meshes_and_sub_meshes(rank):
    mesh, size, ones, nine = grid(), dist.get_world_size(), torch.ones(4, 4), torch.ones(9)
    hybrid = spread(ones, mesh, Replicate(), Shard(0))
    check([hybrid], [ones], [size])
    check([hybrid, with_grad(nine)], [ones, nine], [size])
    for way in (Shard(0), Replicate()):
        check([hybrid, spread(nine, mesh["tp"], way)], [ones, nine], [size])
    check([spread(ones, mesh["dp"], Shard(1)), spread(nine, mesh["tp"], Shard(0))], [ones, nine], [size])
    check([spread(ones, mesh["dp"], Shard(1)), with_grad(nine)], [ones, nine], [2])
    check([hybrid, spread(nine, DeviceMesh("cpu", [1, 2]), Shard(0))], [ones, nine], [size])


@on(6)
def groups_that_are_no_mesh(rank):
    pairs, _ = dist.new_subgroups(2)
    triples, _ = dist.new_subgroups(3)
    first, second = with_grad([1.0 + rank % 2]), with_grad([3.0 + rank % 3])
    mark_sharded(first, pairs)
    mark_sharded(second, triples)
    check([first, second], [[1.0, 2, 3, 4, 5]], [2, 3])


@on(4)
def ranks_outside_are_not_waited_for(rank):
    mesh = grid()
    if rank < 2:
        assert grad_norm(spread([3.0, 4.0], mesh["tp"], Shard(0))).item() == 5


@on(2)
def fsdp1_units_of_two_strategies(rank):
    for originals in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": originals}
        inner = nn.Linear(1, 1, bias=False)
        model = nn.Sequential(
            FullyShardedDataParallel(inner, sharding_strategy=ShardingStrategy.NO_SHARD, **options)
        )
        model.append(nn.Linear(1, 4, bias=False))
        nn.init.ones_(model[0].weight)
        nn.init.constant_(model[1].weight, 0.375)
        model = FullyShardedDataParallel(model, **options)
        model(torch.tensor([2.0])).sum().backward()
        assert grad_norm(model).item() == 5
        with pytest.raises(TypeError, match="module itself"):
            clip_grad_norm_(model.parameters(), 1)


@on(2)
def marked_experts(rank):
    experts = with_grad([[2.0, 4.0], [6.0, 8.0]][rank])
    mark_sharded(experts, dist.group.WORLD)
    check([experts], [[2.0, 4, 6, 8]], [2])
    assert grad_norm(experts).item() == close(10.954451)
    with pytest.raises(ValueError, match="dim=1"):
        mark_sharded(experts, dist.group.WORLD, dim=1)
    saved = io.BytesIO()
    torch.save(copy.deepcopy(holding(experts=experts)).state_dict() | {"itself": experts}, saved)
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=True)["itself"].shape == (2,)


@on(2)
def pending_sums(rank):
    mesh, v = line(), torch.randn(5)
    parameter = pending([[3.0, 0.0], [0.0, 4.0]][rank], mesh, Partial())
    check([parameter], [[3.0, 4.0]], [2])
    clip_grad_norm_(parameter, 1)
    assert whole(parameter.grad).tolist() == close([0.6, 0.8], 1e-6)
    check([pending(v * (-1) ** rank, mesh, Partial()) for _ in range(20)], [[0.0]], [2])
    check([pending([[6.0, 0.0], [0.0, 8.0]][rank], mesh, Partial("avg"))], [[3.0, 4.0]])
    check([pending(torch.tensor([[1.0], [2.0**-9]][rank]).bfloat16(), mesh, Partial())], [[1 + 2.0**-9]])
    parameter.grad = None if rank else parameter.grad
    check([parameter], [parameter.grad.to_local() if rank == 0 else [3 / 5.000001]])


@on(2)
def a_gradient_that_becomes_a_pending_sum_and_back(rank):
    mesh = line()
    parameter = spread([3.0, 4.0], mesh, Replicate())
    settled, unsettled = parameter.grad, pending([3.0, 4.0], mesh, Partial()).grad
    for parameter.grad, norm in [(settled, 5), (settled, 5), (unsettled, 10), (unsettled, 10), (settled, 5)]:
        assert grad_norm(parameter) == norm


@on(2)
def optimizer_state_that_is_a_pending_sum(rank):
    """As SGD's momentum is on torch 2.9, whose first value is a clone of the gradient."""
    mesh, values = line(), [[3.0, 0.0], [0.0, 4.0]][rank]
    model = holding(**{name: pending(values, mesh, Partial()) for name in "abc"})
    optimizer, track = Idle(model.parameters()), gradmeter.track
    optimizer.state[model.a]["momentum"] = pending(values, mesh, Partial()).grad
    optimizer.state[model.b]["momentum"] = spread([5.0, 12.0], mesh, Shard(0)).grad
    trackers = [track.Stats("momentum"), track.MatrixNorms("spectral_norm", "momentum")]
    with gradmeter.attach(model, optimizer, track=trackers) as meter:
        optimizer.step()
    found = meter.latest()
    keys = ["norm/a", "min_abs/a", "spectral_norm/a", "norm/b", "spectral_norm/b"]
    assert [found[f"momentum/{key}"] for key in keys] == close([5, 3, 4, 13, 12])
    assert "momentum/norm/c" not in found


@on(2)
def gradients_placed_unlike_their_parameters(rank):
    mesh, values = line(), torch.randn(5, 3)
    for own, theirs in [(Replicate(), Shard(0)), (Shard(1), Replicate()), (Shard(0), Shard(1))]:
        parameter = spread(values, mesh, own)
        parameter.grad = distribute_tensor(values.clone(), mesh, [theirs])
        check([parameter], [values])


@on(2)
def stages(rank):
    pipeline = dist.group.WORLD
    parameter = with_grad([3.0 + rank])
    check([parameter], [[3.0, 4.0]], [2], pipeline=pipeline)
    assert clip_grad_norm_(parameter, 1, pipeline=line()).item() == 5
    assert parameter.grad.item() == close([0.6, 0.8][rank], 1e-6)
    assert grad_norm([with_grad([3.0])] if rank else [], pipeline=pipeline).item() == 3


@on(2)
def a_weight_tied_across_stages(rank):
    tied = with_grad([3.0])
    mark_replicated(tied, dist.group.WORLD)
    parameters = [with_grad([4.0]), tied] if rank else [tied]
    check(parameters, [[3.0, 4.0]], [2], pipeline=dist.group.WORLD)
    clip_grad_norm_(parameters, 1, pipeline=dist.group.WORLD)
    assert tied.grad.item() == close(0.6, 1e-6)


@on(4)
def stages_with_meshes_of_their_own(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    own = [spread([3.0, 4.0], mesh["dp"], Shard(0))] if rank < 2 else [with_grad([12.0])]
    check(own, [[3.0, 4, 12]], [2, 2] if rank < 2 else [2], pipeline=mesh["pp"].get_group())
    with pytest.raises(ValueError, match="1-D"):
        grad_norm(own, pipeline=mesh)


@on(2, 3)
def one_row_over_many_ranks(rank):
    check([spread([[1.0, -7.0]], line(), Shard(0))], [[1.0, -7.0]])


@on(2)
def missing_gradients(rank):
    mesh = line()
    parameters = [spread([3.0, 9.0], mesh, Shard(0)), spread([4.0, 12.0], mesh, Shard(0)), with_grad([84.0])]
    for gone, rest in [(0, [3.0, 4, 12, 84]), (1, [3.0, 4, 84]), (2, [3.0, 4, 84])]:
        if rank:
            parameters[gone].grad = None
        check(parameters, [rest], [2])
    stage = with_grad([3.0]) if rank else nn.Parameter(torch.ones(2))
    check([stage], [[3.0]], [2], pipeline=dist.group.WORLD)
    lists = [spread([3.0, 4.0], mesh, Shard(0)).grad, torch.zeros(2)][: 2 - rank]
    assert get_total_norm(lists).item() == 5


@on(2, 3)
def a_nan_on_one_rank_reaches_all(rank):
    check([spread([5.0, math.nan, 1.0], line(), Shard(0))], [[math.nan]])
    check([spread([5.0, math.inf, 1.0], line(), Shard(0)), with_grad([1.0])], [[math.inf]])
    check([with_grad([math.nan if rank else 1.0])], [[math.nan]], pipeline=dist.group.WORLD)


@on(2)
def extreme_values_and_orders(rank):
    for value in (3e20, 1e-25):
        parameter = spread([value, value], line(), Shard(0))
        assert grad_norm(parameter, 60).item() == close(value * 2 ** (1 / 60))


@on(2)
def an_evaluation_forward_after_backward(rank):
    for options in ({}, {"reshard_after_forward": False}, {"reshard_after_forward": True}):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        for unit in (model[0], model):
            fully_shard(unit, mesh=line(), **options)
        model(torch.ones(4)).sum().backward()
        expected = oracle_norm([whole(parameter.grad) for parameter in model.parameters()])
        with torch.no_grad():
            model(torch.ones(4))
        for given in (model, model.parameters(), list(model)):
            assert grad_norm(given).item() == close(expected)
        model.reshard()
        model[0].reshard()
        model.double()  # Swaps the parameters, which a weak reference to them would forbid.


@on(4)
def drawn_shapes_dtypes_and_placements(rank):
    mesh, draw = grid(), random.Random(0)
    for _ in range(25):
        parameters, wholes = [], []
        for _ in range(draw.randint(1, 5)):
            shape = [draw.choice([1, 2, 3, 8]) for _ in range(draw.randint(1, 3))]
            values = torch.randn(shape).to(draw.choice([torch.float32, torch.bfloat16, torch.float16]))
            where = draw.choice([mesh, mesh["dp"], mesh["tp"], None])
            ways = [draw.choice([Replicate(), Shard(draw.randrange(len(shape)))]) for _ in range(2)]
            parameters.append(
                with_grad(values) if where is None else spread(values, where, *ways[: where.ndim])
            )
            if draw.random() < 0.2:
                parameters[-1].grad = None
            else:
                wholes.append(values)
        check(parameters, wholes)
        with counting_collectives() as ran:
            grad_norm(parameters)
        assert len(ran) <= 1


@pytest.mark.parametrize(("case", "count"), CASES)
def test_on_ranks(case, count):
    run_ranks(count, case)


@pytest.mark.parametrize("case", [shards, pending_sums, missing_gradients, a_nan_on_one_rank_reaches_all])
def test_on_ranks_with_the_torch_kernel(torch_kernel, case):
    run_ranks(2, case)


def _reads(rank):
    mesh = grid()
    parameters = [spread(torch.ones(3, 3), mesh["tp"], Shard(0)), pending([1.0], mesh["tp"], Partial())]
    stages = mesh["dp"]
    with host_reads() as reads:
        for p in ORDERS:
            clip_grad_norm_([*parameters, with_grad(torch.ones(2))], 0.1, p, pipeline=stages)
    return reads


def test_merging_never_reads_the_host(torch_kernel):
    assert run_ranks(4, _reads) == [[]] * 4


def _travel(rank):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    cpu, torch.cuda.current_device = torch.device("cpu"), lambda: 1
    return travel_device(Axis(dist.new_group(backend="cuda:fake")), cpu), travel_device(
        Axis(dist.group.WORLD), cpu
    )


def test_cpu_tables_travel_on_the_device_of_the_group():
    assert run_ranks(1, _travel) == [(torch.device("cuda", 1), torch.device("cpu"))]
