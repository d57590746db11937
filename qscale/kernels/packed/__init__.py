"""A few rows of 16-bit floats times packed 4-bit codes, which are expanded in registers."""
