"""`examples/titan.py` in torchtitan's own trainer, against its Llama in one process, document by document."""

import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import cross_entropy

import cpattn

pytestmark = [pytest.mark.long, pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan")]
SEQ, EOS, VOCABULARY = 32, 0, 16


@contextmanager
def on_cpus():
    """torchtitan takes a machine without an accelerator for one with CUDA."""
    import torchtitan.train  # noqa: F401

    device = mock.Mock(**{"get_device_properties.return_value.total_memory": 1, "memory_stats.return_value": {}})
    device.get_device_name.return_value = "CPU"
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            for attribute, value in (("device_type", "cpu"), ("device_module", device)):
                if name.startswith("torchtitan") and attribute in vars(module):
                    stack.enter_context(mock.patch.object(module, attribute, value))
        stack.enter_context(mock.patch.dict(os.environ, LOCAL_RANK="0"))
        stack.enter_context(
            mock.patch("torchtitan.distributed.utils.init_distributed", lambda *_, **__: dist.get_world_size())
        )
        stack.enter_context(mock.patch("torchtitan.tools.utils.GarbageCollection"))
        yield


def batch_of(step, replica, rows):
    tokens = torch.randint(VOCABULARY, (rows, SEQ + 1), generator=torch.Generator().manual_seed(10 * step + replica))
    return {"input": tokens[:, :-1]}, tokens[:, 1:]


def tiny(mask_type):
    from torchtitan.models.llama3 import TransformerModelArgs

    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 8, "max_seq_len": SEQ}
    kind = "sdpa" if mask_type == "causal" else "flex"
    return TransformerModelArgs(vocab_size=VOCABULARY, attn_type=kind, attn_mask_type=mask_type, **sizes)


def one_process(weights, batches, mask_type):
    from torchtitan.models.llama3 import Transformer

    model = Transformer(replace(tiny(mask_type), attn_type="sdpa"))
    model.load_state_dict(weights)
    tokens, labels = torch.cat([each["input"] for each, _ in batches]), torch.cat([each for _, each in batches])
    loss = 0
    for row, targets in zip(tokens, labels, strict=True):
        ends = [place + 1 for place in range(SEQ - 1) if row[place] == EOS and mask_type == "block_causal"]
        for start, stop in pairwise([0, *ends, SEQ]):
            logits = model(row[None, start:stop], positions=torch.arange(start, stop)[None])
            loss = loss + cross_entropy(logits[0], targets[start:stop], reduction="sum") / labels.numel()
    loss.backward()
    return loss, {name: each.grad for name, each in model.named_parameters()}


def check_trainer(folder, flags, mask_type="block_causal", rows=2):
    with on_cpus():
        from torchtitan.config import ConfigManager
        from torchtitan.protocols import train_spec

        import titan

        spec = replace(
            train_spec.get_train_spec("llama3"),
            model_args={"debugmodel": tiny(mask_type)},
            build_tokenizer_fn=lambda config: SimpleNamespace(eos_id=EOS),
            build_dataloader_fn=None,
            state_dict_adapter=None,
        )
        given = f"--job.dump_folder {folder} --model.hf_assets_path {folder} --training.seq_len {SEQ} {flags}"
        given += " --parallelism.context_parallel_degree 2 --training.mixed_precision_param float32 --debug.seed 0"
        with mock.patch.object(train_spec, "get_train_spec", lambda name: spec):
            trainer = titan.Trainer(ConfigManager().parse_args(given.split()))
        model, dims = trainer.model_parts[0], trainer.parallel_dims
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo has no sum with a factor
        replicas = dims.dp_shard
        replica = dims.get_mesh("batch").get_local_rank() if replicas > 1 else 0

        def whole(of):
            plain = (name.replace("._orig_mod", "").replace("._checkpoint_wrapped_module", "") for name, _ in named)
            return {name: of(each).full_tensor() for name, (_, each) in zip(plain, named, strict=True)}

        named = list(model.named_parameters())
        for step in range(2):
            batches = [batch_of(step, each, rows) for each in range(replicas)]
            want_loss, want = one_process(whole(torch.Tensor.detach), batches, mask_type)
            inputs, labels = batches[replica]
            count = torch.tensor(float(replicas * labels.numel()))
            loss = trainer.forward_backward_step(input_dict=inputs, labels=labels, global_valid_tokens=count).detach()
            loss = loss.full_tensor() if hasattr(loss, "full_tensor") else loss
            dist.all_reduce(loss, group=dims.get_mesh("loss").get_group())
            torch.testing.assert_close(loss, want_loss)
            torch.testing.assert_close(whole(lambda each: each.grad), want)
            trainer.optimizers.step()
            trainer.optimizers.zero_grad()
    assert len(trainer.sharding.positions) == SEQ // 2 and isinstance(trainer.cp, cpattn.ContextParallel)


TP = "--parallelism.tensor_parallel_degree 2"
BY_OPERATOR = "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op"


@pytest.mark.parametrize(
    ("size", "flags", "others"),
    [
        (4, f"{TP} --activation_checkpoint.mode full", {}),
        (8, f"{TP} {BY_OPERATOR}", {}),
        (4, f"{TP} {BY_OPERATOR} --compile.enable --compile.backend aot_eager", {"rows": 1}),
        (2, "--activation_checkpoint.mode none", {"mask_type": "causal"}),
    ],
    ids=["with TP", "with TP and two replicas", "compiled", "causal"],
)
def test_the_trainer_equals_one_process(ranks, tmp_path, size, flags, others):
    try:
        ranks(size).run(check_trainer, str(tmp_path), flags, **others)
    finally:
        ranks(size).close()  # torchtitan changes the process's settings
