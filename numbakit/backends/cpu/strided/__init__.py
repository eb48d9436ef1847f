"""Strided copies and sums: slices, tiles, splits, concats and their gradients."""
