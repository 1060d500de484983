"""News of dead, failed and stuck ranks, and the end of waits for them."""
