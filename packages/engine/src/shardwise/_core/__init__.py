"""Training on a mesh. It knows nothing of DeepSpeed, and `trainer.py` is where to start."""
