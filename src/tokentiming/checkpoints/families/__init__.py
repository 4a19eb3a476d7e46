"""Builds a `Spec` from the config and the tensors of each supported model family."""
