"""Decoding one new token per sequence: store its key and value in a pool of pages, and attend to the pool.

Nothing here is planned per step. On a GPU the tables live on the device and the launches never change, so
a step can be captured in a CUDA graph. Steps with more tokens go through `decoding/multi_token.py`.
"""

from .choice import decoder_for
from .interface import TokenDecoder, Work
from .tables import DeviceTables, HeldPages, Token

__all__ = ["DeviceTables", "HeldPages", "Token", "TokenDecoder", "Work", "decoder_for"]
