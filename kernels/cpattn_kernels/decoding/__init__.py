"""Attention of new tokens over the keys in a pool of pages. There are two paths:

- `single_token/` takes one new token per sequence and plans nothing, so a CUDA graph can capture it.
- `multi_token.py` takes any step, on any backend. It plans each step on the host, so it cannot be captured.
"""
