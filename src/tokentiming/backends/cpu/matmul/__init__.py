"""Packed weight matrices and their matmul kernels."""
