"""Keep tensors in host memory or on disk, and walk them in windows."""
