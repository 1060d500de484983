"""Flat buffers, and each parameter's place in one. Nothing here knows of passes, gradients or optimizers."""
