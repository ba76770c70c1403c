"""The route `enable`: the caller splits each batch with `shard_batch`, and gets this rank's results."""
