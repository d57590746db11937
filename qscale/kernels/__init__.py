"""Pallas Mosaic GPU kernels. Importing `dispatch` or `results` does not import Pallas."""
