"""What a model's layers run on a shard, under both routes: attention, recurrences and random numbers."""
