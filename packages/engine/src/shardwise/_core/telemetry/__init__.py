"""What a run shows of itself: progress lines, timings, memory and metrics. Every time in it comes from events."""
