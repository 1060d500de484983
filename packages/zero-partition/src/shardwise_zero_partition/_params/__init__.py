"""Sharded parameters: how they are gathered when they are used, and released afterwards."""
