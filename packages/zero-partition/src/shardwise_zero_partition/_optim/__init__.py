"""The optimizer step on shards."""
