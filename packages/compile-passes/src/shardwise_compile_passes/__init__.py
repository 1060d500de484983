"""Graph analysis, and passes that schedule communication, over a runtime that you supply."""
