"""What quantizing computes, as plain functions of arrays that XLA and the kernels share."""
