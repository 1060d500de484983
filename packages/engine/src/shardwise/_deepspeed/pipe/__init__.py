"""DeepSpeed's classes for a model that is a list of layers."""
