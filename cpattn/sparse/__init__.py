"""Sparse attention, whose keys an indexer chooses. See docs/sparse-attention.md.

Each line imports only those below it:

    functional.py                       the public functions
    prepare.py                          their checks and defaults
    loss.py                             the indexer's loss
    attend.py, select.py, pool.py       attention over chosen keys; choosing them; pooling groups of tokens
    operators.py                        how each of those four becomes a `torch.library` operator
    chosen.py                           from a query's indices to rows of the fetched keys
    seen.py                             the keys that a rank's queries see, and which of them each query does
    groups.py, fetch.py                 the groups of a batch; bringing rows from the ranks that hold them

Here the rows of a batch lie end to end. A *place* is `batch row * seq_len + position`.
"""
