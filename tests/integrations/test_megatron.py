"""Real megatron-core models on real ranks, against Megatron's own attention on the whole sequence."""

import copy
import multiprocessing
import random
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version

import corpus
from cpattn.modules.te import dot_product
from support.megatron_models import SEQ, assert_same, build, megatron_on_the_cpu, pair, run, whole_batch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("megatron"), reason="needs the megatron extra")]
LENGTHS, SLOTS = [0, 5, 19, 27], [0, 8, 24, 32]


def check_dense(tp, options):
    with megatron_on_the_cpu(tp, [2, 2] if options.get("cp_comm_type") == "a2a+p2p" else None) as state:
        from cpattn.integrations import megatron

        (plain, model), batch = pair(state, **options), whole_batch()
        loss = run(model, megatron.shard_batch(batch))
        assert_same(model, loss, plain, run(plain, batch), state.get_context_parallel_group())


RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
DENSE = {
    "p2p, a window in one layer": (1, {"window_size": (5, 0), "window_attn_skip_freq": 2, "rope": True}),
    "all_gather, sinks, TP": (2, {"cp_comm_type": "all_gather", "softmax_type": "learnable", "num_query_groups": 2}),
    "a2a, selective recompute": (1, {"cp_comm_type": "a2a", "recompute_granularity": "selective"}),
    "the ready spec, qk_layernorm": (1, {"ready": True, "qk_layernorm": True, "deterministic_mode": True}),
    "a2a+p2p, full recompute": (1, {"cp_comm_type": "a2a+p2p", "softmax_type": "off-by-one", **RECOMPUTE}),
}


@pytest.mark.parametrize("name", DENSE)
def test_loss_and_every_gradient(ranks, name):
    ranks(4).run(check_dense, *DENSE[name], replay=False)


def check_newer_settings():
    with megatron_on_the_cpu() as state:
        from cpattn.integrations import megatron

        contiguous = {"hybrid": True, "attention_cp_layout": "contiguous", "cp_comm_type": "all_gather"}
        for layout, options in (
            ("zigzag", {"attn_logit_softcapping": 1.0, "apply_query_key_layer_scaling": True}),
            ("zigzag", {"hybrid": True}),
            ("contiguous", contiguous | {"linear_cp_layout": "contiguous"}),
        ):
            (plain, model), batch = pair(state, **options), whole_batch()
            loss = run(model, megatron.shard_batch(batch, layout=layout))
            assert_same(model, loss, plain, run(plain, batch), state.get_context_parallel_group())


def test_softcap_hybrid_models_and_contiguous_order(ranks):
    if Version(version("megatron-core")) < Version("0.21"):
        pytest.skip("needs megatron-core 0.21: see scripts/with-new-megatron")
    ranks(4).run(check_newer_settings, replay=False)


def draw_mask(rng):
    """Documents, a prefix or scattered pairs, in one batch row or both."""
    position = torch.arange(SEQ)
    hidden = (position > position[:, None]).repeat(2, 1, 1, 1)
    for row in hidden[: rng.randint(1, 2), 0]:
        cut, kind = rng.randrange(1, SEQ), rng.choice(["documents", "prefix", "one pair", "causal"])
        if kind == "documents":
            row[cut:, :cut] = True
        elif kind == "prefix":
            row[:cut, :cut] = False
        elif kind == "one pair":  # so only one rank's rows differ from the causal mask
            row[cut, 0] = True
    return hidden


def check_masks():
    with megatron_on_the_cpu() as state:
        from cpattn.integrations import megatron

        rng, group = random.Random(0), state.get_context_parallel_group()
        for strategy in ("p2p", "all_gather", "a2a"):
            plain, model = pair(state, cp_comm_type=strategy)
            for _ in range(4):
                model.zero_grad(), plain.zero_grad()
                batch, hidden = whole_batch(), draw_mask(rng)
                part = megatron.shard_batch(batch | {"attention_mask": hidden})
                with mock.patch.object(dot_product, "prepare", wraps=dot_product.prepare) as prepare:
                    loss = run(model, part, rng.choice([part["attention_mask"], hidden]))
                assert_same(model, loss, plain, run(plain, batch, hidden), group)
                is_causal = bool((hidden == torch.ones(SEQ, SEQ).triu(1)).all())
                assert (prepare.call_args.kwargs["visible"] is None) == is_causal


def test_a_mask_on_a_causal_layer_is_obeyed_and_a_causal_one_costs_nothing(ranks):
    ranks(4).run(check_masks, replay=False)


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
            ({"local_cp_size": 1, "cp_group": alone}, alone),
            ({}, state.get_context_parallel_group()),
        ):
            model.zero_grad()
            packing = PackedSeqParams("thd", *offsets, 16, 16, **own)
            loss = run(model, megatron.shard_batch(batch, packed_seq_params=packing), packed_seq_params=packing)
            assert_same(model, loss, plain, want, group)
        hidden = torch.ones(1, 1, SEQ, SEQ).triu(1).bool()
        part = megatron.shard_batch(batch, packed_seq_params=packing)
        assert run(model, part, hidden, packed_seq_params=packing) == run(model, part, packed_seq_params=packing)
        hidden[..., 9, 8] = True
        with pytest.raises(ValueError, match="hides pairs that packed_seq_params shows"):
            run(model, part, hidden, packed_seq_params=packing)
        with pytest.raises(ValueError, match="multiple of 8"):
            megatron.shard_batch(batch, packed_seq_params=PackedSeqParams("thd", *offsets[:2]))


def test_packed_sequences_with_padding_and_a_group_per_batch(ranks):
    ranks(4).run(check_packed, replay=False)


MLA = {
    "mla": True, "rope": True, "rope_type": "rope", "q_lora_rank": 16, "kv_lora_rank": 16, "qk_head_dim": 8,
    "qk_pos_emb_head_dim": 4, "v_head_dim": 6,
}  # fmt: skip


def mla_pair(state, **options):
    """With a list that gets each head's largest score in Megatron's own attention."""
    from megatron.core.transformer import dot_product_attention as own
    from megatron.core.transformer import multi_latent_attention

    largest = []

    class Widths(own.DotProductAttention):
        """Megatron's own attention, told MLA's widths, which only TransformerEngine's takes."""

        def __init__(self, *arguments, k_channels=None, v_channels=0, **keywords):
            super().__init__(*arguments, **keywords)
            self.hidden_size_per_partition = self.num_attention_heads_per_partition * v_channels
            self.scale_mask_softmax.register_forward_pre_hook(
                lambda _, given: largest.append(given[0].detach().masked_fill(given[1], -1e9).amax((0, 2, 3)))
            )

    multi_latent_attention.HAVE_TE = False  # 0.16.1 takes TransformerEngine for installed, and then fails
    multi_latent_attention.QuantizedTensor = ()  # and 0.21 asks `isinstance` about a class of it
    with mock.patch("megatron.core.models.backends.DotProductAttention", Widths):
        plain = build(state, False, **MLA | options)
    model = build(state, True, **MLA | options)
    model.load_state_dict(plain.state_dict())
    return plain, model, largest


def assert_mla_is_same(state, plain, model, latents):
    """`latents` is the number of attention's calls that get one."""
    from cpattn.integrations import megatron
    from cpattn.ops import latent

    for each in (plain, model):
        each.zero_grad()
    want = run(plain, whole_batch(), torch.ones(1, 1, SEQ, SEQ).triu(1).bool())
    with mock.patch.object(latent, "as_inputs", wraps=latent.as_inputs) as as_inputs:
        got = run(model, megatron.shard_batch(whole_batch()))
    assert_same(model, got, plain, want, state.get_context_parallel_group())
    assert as_inputs.call_count == latents


def with_norm_inside(model, normalization):
    """As TransformerEngine's layer has it."""
    for layer in model.decoder.layers:
        projection = layer.self_attention.linear_kv_up_proj
        own = type(projection)

        def forward(self, x, own=own):
            x = x if normalization == "RMSNorm" else x - x.mean(-1, keepdim=True)
            x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * (1 + self.layer_norm_weight)
            return own.forward(self, x if normalization == "RMSNorm" else x + self.layer_norm_bias)

        members = {"forward": forward, "__module__": "megatron.core.extensions.transformer_engine"}
        projection.__class__ = type("TELayerNormColumnParallelLinear", (own,), members)
        projection.layer_norm_weight = torch.nn.Parameter(torch.linspace(-0.5, 0.5, 16))
        projection.layer_norm_bias = None if normalization == "RMSNorm" else torch.nn.Parameter(torch.ones(16))
        projection.normalization, projection.eps, projection.zero_centered_gamma = normalization, 0.01, True


def check_latent():
    with megatron_on_the_cpu(tp=2) as state:
        plain, model, _ = mla_pair(state, ready=True, recompute_granularity="selective")
        assert_mla_is_same(state, plain, model, latents=4)
        for normalization in ("RMSNorm", "LayerNorm"):
            plain, model, _ = mla_pair(state, cp_comm_type="a2a")
            for each in (plain, model):
                with_norm_inside(each, normalization)
            assert_mla_is_same(state, plain, model, latents=2)
        for each in (plain, model):
            projection = each.decoder.layers[0].self_attention.linear_kv_up_proj
            projection.register_forward_hook(lambda module, inputs, results: (results[0].tanh(), None))
        assert_mla_is_same(state, plain, model, latents=1)

        def any_norm(cls, config, hidden_size, **keywords):  # Megatron's own refuses sequence parallelism
            return torch.nn.LayerNorm(hidden_size)

        with mock.patch("megatron.core.transformer.torch_norm.WrappedTorchNorm.__new__", any_norm):
            plain, model, _ = mla_pair(state, sequence_parallel=True)
        assert_mla_is_same(state, plain, model, latents=2)


def test_mla_sends_its_latent_under_tensor_parallelism(ranks):
    ranks(4).run(check_latent, replay=False)


def check_sparse_attention():
    with megatron_on_the_cpu():
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer.experimental_attention_variant.dsa import DSAttention

        from cpattn.integrations import megatron

        spec = get_gpt_layer_local_spec(multi_latent_attention=True)
        spec.submodules.self_attention.submodules.core_attention = DSAttention
        with pytest.raises(ValueError, match=r"DSAttention, whose indexer .* cpattn\.select_keys"):
            megatron.convert_spec(spec)


def test_sparse_attention_is_refused_with_the_way_to_build_it(ranks):
    ranks(4).run(check_sparse_attention, replay=False)


def check_mla_and_qk_clip():
    with megatron_on_the_cpu() as state:
        from megatron.core.packed_seq_params import PackedSeqParams

        from cpattn.integrations import megatron

        plain, model, largest = mla_pair(state, qk_clip=True)
        packing = PackedSeqParams("thd", *[torch.tensor([0, 8, SEQ], dtype=torch.int32)] * 4, SEQ, SEQ)
        batch, document = whole_batch(1), torch.arange(SEQ) >= 8
        want = run(plain, batch, (document[:, None] != document).logical_or(torch.ones(1, 1, SEQ, SEQ).triu(1)))
        got = run(model, megatron.shard_batch(batch, packed_seq_params=packing), packed_seq_params=packing)
        assert_same(model, got, plain, want, state.get_context_parallel_group())

        plain, model, largest = mla_pair(state, qk_clip=True)
        assert_mla_is_same(state, plain, model, latents=2)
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


@pytest.mark.long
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
