"""The local attention core of cpattn. Nothing here knows of ranks, and nothing here is public.

Each line imports only those below it:

    decoding/, sparse/                      attention of new tokens over a pool of pages; and over listed keys
    dispatch/                               which backend serves a call
    backends/, scans/                       the implementations of attention, and of recurrences
    softmax.py                              the fused softmax
    hopper/                                 our attention kernels in Gluon
    triton/, sinks.py, latent.py            our kernels in Triton; attention sinks; keys that are made from a latent
    kernel.py                               the interface between strategies and backends: start here
    bands.py, scores.py, accumulators.py    what that interface is made of
    indexing/                               ranges of positions, and moving rows of tensors
    merge.py, dropout.py, fp8.py            formulas that all backends share
    reference.py                            plain attention, for the checks
    runtime/                                the device, caches, uploads and launches
"""
