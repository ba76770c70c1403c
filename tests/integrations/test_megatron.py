"""Real megatron-core models on real ranks, against Megatron's own attention on the whole sequence."""

import copy
import gc
import multiprocessing
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import corpus

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("megatron"), reason="needs the megatron extra")]
SEQ = 32
LENGTHS, SLOTS = [0, 5, 19, 27], [0, 8, 24, 32]


@contextmanager
def megatron_on_the_cpu(tp=1, levels=None):
    """Megatron's groups, and stand-ins for the CUDA calls of its RoPE, recomputation and own attention."""
    warnings.simplefilter("ignore")
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import random

    gc.collect()
    cp, before = dist.get_world_size() // tp, set(dist.distributed_c10d._world.pg_map)
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp, hierarchical_context_parallel_sizes=levels)
    tensor, state = torch.tensor, torch.zeros(1)
    with ExitStack() as stack:
        stack.callback(parallel_state.destroy_model_parallel)
        for target, name, value in (
            (torch.cuda, "current_device", lambda: "cpu"),
            (torch.cuda, "synchronize", lambda: None),
            (torch.Tensor, "cuda", lambda self, **_: self),
            (torch, "tensor", lambda *a, pin_memory=False, **k: tensor(*a, **k)),
            (random, "_get_cuda_rng_state", lambda *a, **k: state),
            (random, "_set_cuda_rng_state", lambda *a, **k: None),
            (random.CudaRNGStatesTracker, "fork", lambda *a: nullcontext()),
        ):
            stack.enter_context(mock.patch.object(target, name, value))
        yield parallel_state
        dist.barrier()
    for group in set(dist.distributed_c10d._world.pg_map) - before:  # Megatron only forgets them
        dist.destroy_process_group(group)


def build(state, convert, rope=False, mla=False, **options):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    from cpattn.integrations import megatron

    groups, spec = ProcessGroupCollection.use_mpu_process_groups(), get_gpt_layer_local_spec(multi_latent_attention=mla)
    settings = {
        "num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "use_cpu_initialization": True,
        "hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2, "masked_softmax_fusion": False,
        "tensor_model_parallel_size": state.get_tensor_model_parallel_world_size(),
    }  # fmt: skip
    if convert:
        spec = megatron.convert_spec(spec)
        settings["context_parallel_size"] = state.get_context_parallel_world_size()
    else:
        groups.cp = groups.pp  # a group of this rank alone
        options = {name: x for name, x in options.items() if name not in ("cp_comm_type", "qk_clip")}
    torch.manual_seed(0)
    config = (MLATransformerConfig if mla else TransformerConfig)(**settings | options)
    kind = "rope" if rope else "learned_absolute"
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


def check_dense(tp, options):
    with megatron_on_the_cpu(tp, [2, 2] if options.get("cp_comm_type") == "a2a+p2p" else None) as state:
        from cpattn.integrations import megatron

        (plain, model), batch = pair(state, **options), whole_batch()
        loss = run(model, megatron.shard_batch(batch))
        # Megatron's own attention makes its causal mask and window on a GPU.
        with mock.patch.object(torch, "ones", lambda *a, real=torch.ones, device=None, **k: real(*a, **k)):
            assert_same(model, loss, plain, run(plain, batch), state.get_context_parallel_group())


RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
DENSE = {
    "p2p, a window in one layer": (1, {"window_size": (5, 0), "window_attn_skip_freq": 2, "rope": True}),
    "all_gather, sinks, TP": (2, {"cp_comm_type": "all_gather", "softmax_type": "learnable", "num_query_groups": 2}),
    "a2a, selective recompute": (1, {"cp_comm_type": "a2a", "recompute_granularity": "selective"}),
    "a2a+p2p, full recompute": (1, {"cp_comm_type": "a2a+p2p", "softmax_type": "off-by-one", **RECOMPUTE}),
}


@pytest.mark.parametrize("name", DENSE)
def test_loss_and_every_gradient(ranks, name):
    ranks(4).run(check_dense, *DENSE[name], replay=False)


def check_packed():
    with megatron_on_the_cpu() as state:
        from megatron.core.packed_seq_params import PackedSeqParams

        from cpattn.integrations import megatron

        (plain, model), batch, want = pair(state), whole_batch(1), 0
        real, position = torch.zeros(SEQ, dtype=torch.bool), torch.zeros(SEQ, dtype=torch.int64)
        for slot, (start, stop) in zip(SLOTS, pairwise(LENGTHS), strict=False):
            document = slice(slot, slot + stop - start)
            real[document], position[document] = True, torch.arange(stop - start)
            alone = {name: x[:, document] for name, x in (batch | {"position_ids": position[None]}).items()}
            want += run(plain, alone, torch.ones(1, 1, stop - start, stop - start).triu(1).bool())
        batch |= {"position_ids": position[None], "loss_mask": batch["loss_mask"] & real}
        offsets = [torch.tensor(each, dtype=torch.int32) for each in (LENGTHS, LENGTHS, SLOTS, SLOTS)]
        half, alone = dist.new_subgroups(2)[0], state.get_pipeline_model_parallel_group()
        # The batch's own group holds for that call only.
        for own, group in (
            ({"cp_group": half, "local_cp_size": 2}, half),
            ({"local_cp_size": 1}, alone),
            ({}, state.get_context_parallel_group()),
        ):
            model.zero_grad()
            packing = PackedSeqParams("thd", *offsets, 16, 16, **own)
            loss = run(model, megatron.shard_batch(batch, packed_seq_params=packing), packed_seq_params=packing)
            assert_same(model, loss, plain, want, group)
        with pytest.raises(ValueError, match="multiple of 8"):
            megatron.shard_batch(batch, packed_seq_params=PackedSeqParams("thd", *offsets[:2]))


def test_packed_sequences_with_padding_and_a_group_per_batch(ranks):
    ranks(4).run(check_packed, replay=False)


def check_mla_and_qk_clip():
    with megatron_on_the_cpu() as state:
        from megatron.core.transformer import dot_product_attention as own
        from megatron.core.transformer import multi_latent_attention

        from cpattn.integrations import megatron

        sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
        options, largest = {"mla": True, "rope": True, "rope_type": "rope", "qk_clip": True, **sizes}, []

        class Widths(own.DotProductAttention):
            """Megatron's own attention, told MLA's widths, which only TransformerEngine's takes."""

            def __init__(self, *arguments, k_channels=None, v_channels=0, **keywords):
                super().__init__(*arguments, **keywords)
                self.hidden_size_per_partition = 4 * v_channels
                self.scale_mask_softmax.register_forward_pre_hook(
                    lambda _, given: largest.append(given[0].detach().masked_fill(given[1], -1e9).amax((0, 2, 3)))
                )

        multi_latent_attention.HAVE_TE = False  # 0.16.1 takes TransformerEngine for installed, and then fails
        with mock.patch("megatron.core.models.backends.DotProductAttention", Widths):
            plain = build(state, False, **options)
        model, batch = build(state, True, **options), whole_batch()
        model.load_state_dict(plain.state_dict())
        want = run(plain, batch, torch.ones(1, 1, SEQ, SEQ).triu(1).bool())
        assert_same(model, run(model, megatron.shard_batch(batch)), plain, want, state.get_context_parallel_group())
        attention = model.decoder.layers[0].self_attention
        torch.testing.assert_close(attention.core_attention.current_max_attn_logits, largest[0])
        attention.config.qk_clip_threshold, before = 0.1, copy.deepcopy(attention.linear_q_up_proj.weight.data)
        attention.clip_qk()
        assert attention.linear_q_up_proj.weight.norm() < before.norm()


def test_mla_and_qk_clip(ranks):
    ranks(4).run(check_mla_and_qk_clip, replay=False)


def check_checkpoint(folder):
    for tp in (2, 1):
        with megatron_on_the_cpu(tp) as state:
            from megatron.core import dist_checkpointing

            model = build(state, True, softmax_type="learnable")
            sinks = model.decoder.layers[1].self_attention.core_attention.softmax_offset
            metadata = {"dp_cp_group": state.get_data_parallel_group(with_context_parallel=True)}
            if tp == 2:
                sinks.data.copy_(torch.arange(4.0).chunk(2)[state.get_tensor_model_parallel_rank()])
                dist_checkpointing.save(model.sharded_state_dict(metadata=metadata), folder)
            else:
                model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(metadata=metadata), folder))
    for helper in multiprocessing.active_children():  # Megatron's writer would outlive this rank
        helper.kill()
    assert sinks.tolist() == [0, 1, 2, 3]


def test_a_distributed_checkpoint_loads_under_another_split(ranks, tmp_path):
    ranks(4).run(check_checkpoint, str(tmp_path), replay=False)


def run_example(*flags):
    warnings.simplefilter("ignore")
    import megatron_gpt

    args = megatron_gpt.parse_arguments(["--steps", "4", "--seq-len", "200", *flags])
    return megatron_gpt.train(args, corpus.Corpus(corpus.read_documents(None), 0), torch.device("cpu"))


def test_the_example_runs_unpatched_with_the_same_losses_under_any_split(ranks):
    first, second = (ranks(4).run(run_example, *flags, replay=False)[0] for flags in ([], ["--tp-size", "2"]))
    assert first[-1] < first[0] and first == pytest.approx(second, abs=1e-3)
