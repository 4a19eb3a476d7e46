"""Runs kernels as one multithreaded program, on preallocated buffers."""
