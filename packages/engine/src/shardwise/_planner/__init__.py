"""Predict memory and traffic by running the engine on tensors that have no values."""
