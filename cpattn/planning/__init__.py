"""Who computes and sends what. Plans are pure functions of masks and layouts, derived on the host.

Each line imports only those below it. docs/design.md follows one batch through them.

    call_plan.py    the entry point: a call's strategy, and this rank's plan for it
    cost/           the modelled time of each strategy, and of a whole step, by which `"auto"` chooses
    problem.py      a call as all ranks see it
    p2p/            the plan of `p2p`
    gather.py       the plan of `all_gather`
    heads.py        the stages of `a2a`
    arrival.py      the order in which a collective delivers rows
    needs.py        the keys that each rank's queries see
    blocks.py       what a strategy hands to a kernel
    hardware/       nodes, links and their speeds
"""
