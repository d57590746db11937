"""The quantizing kernel. One read of an array serves every variant that can share its tiles.

Where a tile holds whole groups, the kernel measures them too. Otherwise XLA does that first.
"""
