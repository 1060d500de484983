"""DeepSpeed's mixture-of-experts layer, which a script builds with one rank's experts in it."""
