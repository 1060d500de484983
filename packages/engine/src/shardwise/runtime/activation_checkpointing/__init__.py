"""The longer path to `checkpointing`."""
