"""The plan of `p2p`. It is Ring Attention (https://arxiv.org/abs/2310.01889), for any mask and layout.

A *schedule* is for all ranks. A *plan* is one rank's part of it, down to the rows of its buffers.

    rank_plan.py    one rank's plan: the transfers and the blocks of each phase
    transfers.py    its messages, and where each row lies in them
    pacing.py       in which phases it works on its own keys
    choice.py       which schedule a problem gets
    even.py         the ring, where all ranks have about the same work in each round
    uneven/         rounds of equal work, for all other problems
    schedule.py     what both schedules give
"""
