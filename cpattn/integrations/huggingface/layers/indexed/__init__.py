"""Layers whose indexer chooses each query's keys, as in DeepSeek V3.2. They run on `cpattn.sparse`.

The model's own code computes the indexer's queries, keys and weights. Stand-ins for the helpers that its families
share take over where tokens meet.

    steps        what the stand-ins do, in a sharded call and in a trial
    masks        the mask that these layers get, and the keys that they have chosen
    scores       the indexer's scores, as a formula that is never evaluated for all pairs
    helpers      the stand-ins
    modules      finding and wrapping the modules that need them
    compressed   DeepSeek V4, which attends to pooled keys beside a window
    blocks       MiniMax M3, whose indexer uses no helper
"""
