"""One order of collectives on every rank."""
