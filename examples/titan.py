"""torchtitan 0.2.2's trainer for Llama, with cpattn as its context parallelism. It takes torchtitan's flags.

torchrun --nproc-per-node 8 examples/titan.py --job.config_file llama3_8b.toml --model.flavor 8B_flex \
    --parallelism.tensor_parallel_degree 2 --parallelism.context_parallel_degree 2
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torchtitan import train
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.llama3.infra import parallelize
from torchtitan.models.llama3.model.model import Attention

import cpattn

# Selective checkpointing keeps attention's result, as it does that of PyTorch's kernels.
parallelize._op_sac_save_list.add(torch.ops.cpattn.attention.default)


def packed(tokens: Tensor, eos_id: int) -> cpattn.Mask:
    """As in torchtitan's `block_causal`, a document ends with its end-of-text token, or with its row."""
    rows = []
    for row in tokens.cpu():
        ends = (row[:-1] == eos_id).nonzero()[:, 0] + 1
        rows.append(list(pairwise([0, *ends.tolist(), len(row)])))
    return cpattn.Mask(causal=True, documents=rows if len(rows) > 1 else rows[0])


class Trainer(train.Trainer):
    def __init__(self, job_config: Any) -> None:
        parallelism = job_config.parallelism
        if parallelism.context_parallel_degree < 2:
            raise ValueError("set parallelism.context_parallel_degree to 2 or more, or run torchtitan's own trainer")
        if parallelism.pipeline_parallel_degree > 1 or job_config.validation.enable:
            raise ValueError("pipelining and validation shard batches in their own way; switch them off")
        super().__init__(job_config)
        self.cp = cpattn.ContextParallel(self.parallel_dims.get_mesh("cp"))
        layers = [module for module in self.model_parts[0].modules() if isinstance(module, Attention)]
        if not layers:
            raise ValueError(f"this trainer is for llama3, not {job_config.model.name}")
        for attention in layers:
            # The old module has the hooks of PyTorch's context parallelism. SDPA needs no BlockMask.
            attention.inner_attention = ScaledDotProductAttentionWrapper()
            attention.attn_type = "sdpa"
        if job_config.compile.enable:
            # Under TP, embeddings arrive as a pending collective. A compiled layer of torch 2.13 drops its gradient.
            self.model_parts[0].tok_embeddings.register_forward_hook(lambda module, tokens, result: result.clone())

    def forward_backward_step(self, *, input_dict: dict[str, Tensor], **others: Any) -> Tensor:
        tokens = input_dict["input"]
        is_packed = self.model_args.attn_mask_type == "block_causal"
        mask = packed(tokens, self.tokenizer.eos_id) if is_packed else cpattn.Mask(causal=True)
        # Sequence parallelism splits each rank's tokens again.
        self.sharding = self.cp.sharding(tokens.shape[1], mask=mask, multiple_of=self.parallel_dims.tp)
        with cpattn.context_parallel(self.sharding, mask):
            return super().forward_backward_step(input_dict=input_dict, **others)

    def post_dataloading_process(self, input_dict: dict[str, Tensor], labels: Tensor) -> tuple[Any, ...]:
        """The labels are shifted already. torchtitan divides by their number, and sums the ranks' gradients."""
        tokens = input_dict["input"]
        positions = self.sharding.positions.to(tokens.device)[None]
        return self.sharding.shard(tokens, 1), self.sharding.shard(labels, 1), {}, {"positions": positions}


if __name__ == "__main__":
    train.main(Trainer)
