"""Gradients: from autograd to each rank's shard of their mean, and from there to `.grad`."""
