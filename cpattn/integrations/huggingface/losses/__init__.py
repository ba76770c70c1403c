"""Losses that never build the logits of the whole batch. `deferred.py` explains how."""
