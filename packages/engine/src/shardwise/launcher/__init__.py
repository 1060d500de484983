"""DeepSpeed's launcher, for programs that call it as a function."""
