"""Runs a `Spec` on Numba kernels. Other packages import only `loading` and `linear`."""
