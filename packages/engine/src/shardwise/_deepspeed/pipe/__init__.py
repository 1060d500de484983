"""DeepSpeed's pipeline classes."""
