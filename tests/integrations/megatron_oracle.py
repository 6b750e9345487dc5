"""Puts a Megatron model's tensors together by hand, and works its passes out again in float64."""

import math
import re
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.integrations import megatron_gpt as gpt
from tests.integrations.megatron_gpt import mpu

EMBEDDING = "embedding.word_embeddings.weight"


def _whole_name(setup, chunk_number, name):
    """With the model's own numbers for layers and experts."""
    chunks = setup.pp * (setup.vp or 1)
    first_layer = (chunk_number * setup.pp + mpu.get_pipeline_model_parallel_rank()) * setup.layers // chunks
    first_expert = mpu.get_expert_model_parallel_rank() * (setup.experts or 0) // setup.ep
    name = re.sub(r"(?<=layers\.)\d+", lambda found: str(first_layer + int(found[0])), name)
    name = re.sub(r"(?<=local_experts\.)\d+", lambda found: str(first_expert + int(found[0])), name)
    name = name.replace("module.", "")
    return EMBEDDING if setup.tied and name == "output_layer.weight" else name


def _split_dim(name):
    if re.search(r"word_embeddings|output_layer|linear_qkv|linear_fc1", name):
        return 0
    return 1 if re.search(r"(linear_proj|linear_fc2)\.weight", name) else None


def _own_part(training, parameter):
    """The entries that this rank updates, the tensor that it updates for them, and its optimizer's state."""
    for member in training.optimizer.chained_optimizers:
        if not training.setup.distributed:
            master = getattr(parameter, "main_param", parameter)
            if any(master is own for own in member.get_parameters()):
                return slice(None), master, member.state.get(master)
        elif parameter in member.model_param_gbuf_map:
            stretch = member._get_model_param_range_map(parameter)["param"]
            group, place = member.model_param_group_index_map[parameter]
            master = member.param_groups[group]["params"][place]
            return slice(stretch.start, stretch.end), master, member.state.get(master)
    return None


def gather(training, source):
    """Whole float64 tensors by name: "main_grad", "model", or the optimizer's "param", "grad" or state."""
    own = []
    for number, chunk in enumerate(training.chunks):
        for name, parameter in chunk.named_parameters():
            if source == "model":
                stretch, values = slice(None), parameter
            elif part := _own_part(training, parameter):
                stretch, master, state = part
                known = {"main_grad": parameter.main_grad.view(-1)[stretch], "param": master}
                values = master.grad if source == "grad" else (known | (state or {}))[source]
            else:
                continue
            is_expert = "local_experts" in name
            place = (
                mpu.get_expert_tensor_parallel_rank() if is_expert else mpu.get_tensor_model_parallel_rank()
            )
            values = values.detach().double().flatten().numpy()
            own.append((_whole_name(training.setup, number, name), place, parameter.shape, stretch, values))
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), own)
    shards = {}
    for name, place, shape, stretch, values in (part for parts in everyone for part in parts):
        shard = shards.setdefault(name, {}).setdefault(
            place, torch.full(shape, math.nan, dtype=torch.float64)
        )
        shard.view(-1)[stretch] = torch.from_numpy(values)
    return {
        name: parts[0]
        if (dim := _split_dim(name)) is None
        else torch.cat([parts[i] for i in sorted(parts)], dim)
        for name, parts in shards.items()
    }


def replay(training):
    """The last `backward` in one process: the loss, gradients, blocks' outputs, logits and experts' loads."""
    weights = {name: whole.requires_grad_() for name, whole in gather(training, "model").items()}
    workers = range(mpu.get_data_parallel_world_size())
    tokens = torch.cat(
        [gpt.tokens_of(training.steps, w, i) for w in workers for i in range(gpt.MICRO_BATCHES)]
    )
    seen = SimpleNamespace(outputs={}, max_logits={}, loads={})

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        return F.layer_norm(x, [gpt.WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def mlp(x, name):
        return linear(F.gelu(linear(x, f"{name}.linear_fc1")), f"{name}.linear_fc2")

    def attention(x, name):
        query, key, value = (
            linear(x, f"{name}.linear_qkv").unflatten(2, (gpt.HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        )
        logits = query @ key.mT / math.sqrt(gpt.WIDTH / gpt.HEADS)
        logits = logits.masked_fill(torch.ones(gpt.LENGTH, gpt.LENGTH).triu(1) > 0, -math.inf)
        seen.max_logits[f"{name}.core_attention"] = logits.max().item()
        return linear((logits.softmax(-1) @ value).transpose(1, 2).flatten(2), f"{name}.linear_proj")

    def mixture(x, name):
        scores, chosen = (logits := linear(x, f"{name}.router")).topk(gpt.TOP_K)
        seen.loads[f"{name}.router"] = chosen.flatten().bincount(minlength=training.setup.experts)
        shares = torch.zeros_like(logits).scatter(-1, chosen, scores.softmax(-1)).unbind(-1)
        return sum(
            share[..., None] * mlp(x, f"{name}.experts.local_experts.{i}") for i, share in enumerate(shares)
        )

    x = weights[EMBEDDING][tokens[:, :-1]] + weights["embedding.position_embeddings.weight"]
    for name in (f"decoder.layers.{number}" for number in range(training.setup.layers)):
        x = x + attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attention")
        x = x + (mixture if training.setup.experts else mlp)(
            norm(x, f"{name}.pre_mlp_layernorm"), f"{name}.mlp"
        )
        seen.outputs[name] = x
    head = weights.get("output_layer.weight", weights[EMBEDDING])
    seen.outputs["output_layer"] = logits = norm(x, "decoder.final_layernorm") @ head.T
    for output in seen.outputs.values():
        output.retain_grad()
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    seen.loss, seen.gradients = loss.item(), {name: weight.grad for name, weight in weights.items()}
    return seen
