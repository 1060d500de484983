"""Work with a model that tensor parallelism has split."""
