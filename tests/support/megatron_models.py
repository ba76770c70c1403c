"""Small megatron-core models on the CPU, with and without cpattn."""

import gc
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist

SEQ = 32


_ONLY_WITH_CPATTN = ("cp_comm_type", "qk_clip", "attention_cp_layout", "linear_cp_layout")


def _rope_on_the_cpu():
    """Newer versions ask for `torch.device("cuda", current_device())`."""
    from megatron.core.models.common.embeddings import rotary_pos_embedding

    return mock.patch.object(rotary_pos_embedding, "torch", _TorchWithoutDevices())


class _TorchWithoutDevices:
    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, *_):
        return torch.device("cpu")


@contextmanager
def megatron_on_the_cpu(tp=1, levels=None):
    """Megatron's groups, and stand-ins for the CUDA calls of its RoPE, recomputation and own attention."""
    warnings.simplefilter("ignore")
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import random

    gc.collect()
    cp, before = dist.get_world_size() // tp, set(dist.distributed_c10d._world.pg_map)
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp, hierarchical_context_parallel_sizes=levels)
    tensor, ones, state = torch.tensor, torch.ones, torch.zeros(1)
    with ExitStack() as stack:
        stack.callback(parallel_state.destroy_model_parallel)
        for target, name, value in (
            (torch.cuda, "current_device", lambda: "cpu"),
            (torch.cuda, "is_current_stream_capturing", lambda: False),
            (torch.cuda, "synchronize", lambda: None),
            (torch, "ones", lambda *a, device=None, **k: ones(*a, **k)),
            (torch.Tensor, "cuda", lambda self, **_: self),
            (torch, "tensor", lambda *a, pin_memory=False, **k: tensor(*a, **k)),
            (random, "_get_cuda_rng_state", lambda *a, **k: state),
            (random, "_set_cuda_rng_state", lambda *a, **k: None),
            (random.CudaRNGStatesTracker, "fork", lambda *a: nullcontext()),
        ):
            stack.enter_context(mock.patch.object(target, name, value))
        stack.enter_context(_rope_on_the_cpu())
        yield parallel_state
        dist.barrier()
    for group in set(dist.distributed_c10d._world.pg_map) - before:  # Megatron only forgets them
        dist.destroy_process_group(group)


def hybrid_spec(layer):
    """The stock spec, with an attention layer that needs no TransformerEngine."""
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec

    own = {"attention_layer": layer, "final_norm": layer.submodules.input_layernorm}
    return replace(hybrid_stack_spec, submodules=replace(hybrid_stack_spec.submodules, **own))


def build(state, convert, rope=False, mla=False, hybrid=False, ready=False, **options):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    from cpattn.integrations import megatron

    groups = ProcessGroupCollection.use_mpu_process_groups()
    spec = get_gpt_layer_local_spec(multi_latent_attention=mla, qk_layernorm=options.get("qk_layernorm", False))
    settings = {
        "num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "use_cpu_initialization": True,
        "hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2, "masked_softmax_fusion": False,
        "tensor_model_parallel_size": state.get_tensor_model_parallel_world_size(),
    }  # fmt: skip
    if hybrid:
        spec = hybrid_spec(spec)
    if convert:
        spec = megatron.gpt_layer_spec if ready else megatron.convert_spec(spec)
        settings["context_parallel_size"] = state.get_context_parallel_world_size()
    else:
        groups.cp = groups.pp  # a group of this rank alone
        options = {name: x for name, x in options.items() if name not in _ONLY_WITH_CPATTN}
    torch.manual_seed(0)
    config = (MLATransformerConfig if mla else TransformerConfig)(**settings | options)
    kind = "rope" if rope else "learned_absolute"
    if hybrid:
        from megatron.core.models.hybrid.hybrid_model import HybridModel

        return HybridModel(
            config, spec, 64, SEQ, hybrid_layer_pattern="**", position_embedding_type="none", pg_collection=groups
        )
    return GPTModel(config, spec, 64, SEQ, position_embedding_type=kind, pg_collection=groups)


def whole_batch(rows=2):
    tokens = torch.randint(64, (rows, SEQ), generator=torch.Generator().manual_seed(0))
    position = torch.arange(SEQ).expand(rows, -1)
    return {"tokens": tokens, "labels": tokens.roll(-1, 1), "position_ids": position, "loss_mask": position % 5 > 0}


def run(model, batch, mask=None, **keywords):
    each = model(batch["tokens"], batch["position_ids"], mask, labels=batch["labels"], **keywords)
    (loss := (each * batch["loss_mask"]).sum() / SEQ).backward()
    return loss.detach()


def assert_same(model, loss, plain, want, group):
    got = {"loss": loss} | {name: x.grad for name, x in model.named_parameters()}
    for x in got.values():
        dist.all_reduce(x, group=group)
    want = {"loss": want} | {name: x.grad for name, x in plain.named_parameters()}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def pair(state, **options):
    plain, model = build(state, False, **options), build(state, True, **options)
    model.load_state_dict(plain.state_dict())
    return plain, model
