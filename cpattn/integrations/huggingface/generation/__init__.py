"""`generate`, with a sharded prefill and cache. The loop, the sampling and the stopping are transformers' own.

The prompts run as any batch does under `parallelize`, and each rank keeps the keys of the tokens that it held. A new
token then runs on every rank. Each attends to its own keys, and only `out` and `lse` travel. The model itself never
sees a cache: its calls of attention and of the recurrences are matched to what was kept by their order.

    call.py         the public function, and what it refuses
    steps.py        the model's calls: one prefill, and then a token at a time
    shards.py       what the layers meet in those two
    keys.py         an attention layer's keys on this rank
    visible.py      which of them a new token sees
"""
