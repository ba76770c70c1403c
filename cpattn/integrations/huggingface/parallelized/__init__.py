"""The route `parallelize`: the model takes the whole batch, and returns whole results. Start at `model.py`."""
