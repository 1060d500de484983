"""DeepCompile's utilities, and its form of a pass, as views of compile-passes and offload."""
