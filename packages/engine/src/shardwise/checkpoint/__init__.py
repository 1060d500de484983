"""DeepSpeed's helpers for checkpoint files. To save and load, see `save`, `load` and the engine."""
