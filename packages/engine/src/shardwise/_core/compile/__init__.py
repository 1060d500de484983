"""engine.compile(): the model in compiled graphs, with its communication scheduled by passes."""
