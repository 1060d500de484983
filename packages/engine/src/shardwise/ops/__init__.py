"""Fused optimizers, under DeepSpeed's names. They work alone, and take the fused path when passed to `initialize`."""

from shardwise.ops import adagrad, adam, lamb, lion

__all__ = ["adagrad", "adam", "lamb", "lion"]
