"""Ways to keep fewer activations in a model whose code stays as it is."""
