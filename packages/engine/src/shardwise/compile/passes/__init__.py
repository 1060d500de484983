"""The passes for a schedule, in DeepSpeed's modules and under its names."""
