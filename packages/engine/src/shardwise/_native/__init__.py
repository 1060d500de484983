"""The face for plain PyTorch loops: `shard`, and the few calls that go with it."""
