"""Predict memory and traffic by running the trainer on tensors that have no values. Start at `planner.py`."""
