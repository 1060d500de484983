"""Modules that other libraries import from `deepspeed`, and that are no part of `shardwise`."""
