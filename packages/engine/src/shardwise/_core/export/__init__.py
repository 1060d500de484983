"""Whole weights for a consumer outside the trainer, such as an inference server."""
