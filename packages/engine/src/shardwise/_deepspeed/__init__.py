"""DeepSpeed's config, calls and names, as an adapter over the core."""
