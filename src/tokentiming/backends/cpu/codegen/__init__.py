"""Compiles kernels for this processor, and caches them on disk."""
