"""The model in compiled graphs, with its communication scheduled by passes. `start.compile_model` is the way in."""
