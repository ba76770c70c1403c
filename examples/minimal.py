"""A whole context-parallel training loop: one attention layer learns to continue a repeated pair of tokens.

torchrun --nproc-per-node 2 examples/minimal.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import cpattn

VOCAB, SEQ_LEN, HEADS, HEAD_DIM = 16, 256, 4, 16
WIDTH = HEADS * HEAD_DIM


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCAB, WIDTH)
        self.position_embedding = nn.Embedding(SEQ_LEN, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens: Tensor, positions: Tensor, mask: cpattn.Mask, sharding: cpattn.Sharding) -> Tensor:
        # Every tensor holds this rank's tokens only. Attention alone looks across the ranks.
        x = self.token_embedding(tokens) + self.position_embedding(positions)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, HEAD_DIM)).unbind(2)
        out = cpattn.attention(q, k, v, mask, sharding)
        return self.head(x + out.flatten(2))


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    cp = cpattn.ContextParallel()  # all ranks share each sequence

    torch.manual_seed(0)  # so every rank draws the same weights and the same batches
    model = DistributedDataParallel(Model().to(device))  # it averages the ranks' gradients
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    for step in range(41):
        # Two packed documents. Each repeats its own pair of tokens.
        pairs = torch.randint(VOCAB, (4, 2, 2))
        tokens = torch.cat([pairs[:, 0].repeat(1, 48), pairs[:, 1].repeat(1, 80)], dim=1).to(device)
        mask = cpattn.Mask(causal=True, cu_seqlens=[0, 96, SEQ_LEN])

        sharding = cp.sharding(SEQ_LEN, mask=mask)  # deals the tokens so that the ranks have equal work
        batch = sharding.shard_batch(tokens)  # this rank's tokens, their positions and their labels
        logits = model(batch.tokens, batch.positions, mask, sharding)
        loss = cross_entropy(logits.mT, batch.labels, reduction="sum") * batch.loss_weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        if step % 10 == 0:
            mean_loss = loss.detach() / cp.size
            dist.all_reduce(mean_loss)
            if cp.rank == 0:
                print(f"step {step}  loss {mean_loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
