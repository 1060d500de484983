"""Which parameters form a unit, which ranks hold it and what is sharded. Nothing here holds memory or communicates."""
