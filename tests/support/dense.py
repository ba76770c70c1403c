import numpy as np


def draw(bands, queries, keys, batch=1):
    """How many bands cover each pair, `[batch, queries, keys]`. Also checks that they are tight."""
    counts = np.zeros((batch, queries, keys), dtype=int)
    for q0, q1, k0, k1, lo, hi, b0, b1 in bands:
        assert 0 <= q0 < q1 <= queries and 0 <= k0 < k1 <= keys
        ahead = np.arange(k0, k1) - np.arange(q0, q1)[:, None]
        visible = (lo <= ahead) & (ahead <= hi)
        assert visible.any(0).all() and visible.any(1).all()
        counts[b0:b1, q0:q1, k0:k1] += visible
    return counts
