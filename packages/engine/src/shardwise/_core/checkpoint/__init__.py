"""The engine's state as a checkpoint's named ranges and objects. docs/checkpoint-format.md lists the names."""
