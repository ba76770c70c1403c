r"""What `cp_size="auto"` adds to `parallelize`: each rank passes a batch of its own, as under data parallelism.

    rank 0   its batch --embedding, towers--\                       /--head, loss--> its results
                                             >--one row, balanced--<
    rank 1   its batch --embedding, towers--/     the text layers   \--head, loss--> its results

A rank's loss is the one that it would have had alone. So the mean of the ranks' gradients is the same, and the trainer
and its loader stay as they are.

    passes.py       one batch of every rank, in as many passes as the limit on tokens needs
    exchanged.py    the placement of one pass
    job.py          the ranks, their groups, and planning ahead
    deal.py         from all ranks' pieces to the row of each group and pass
"""
