"""A whole model, sharded: its construction, and the calls that span its units."""
