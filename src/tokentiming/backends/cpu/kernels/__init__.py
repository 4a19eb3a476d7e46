"""The kernels other than matrix products."""
