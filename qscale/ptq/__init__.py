"""After training: stored scales from data, and kernels as codes."""
