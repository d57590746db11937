"""Pallas Mosaic GPU kernels: `matmul`, `pointwise` and `quantizing`, and the code they share.

Importing `dispatch` or `quantizing.variants` does not import Pallas.
"""
