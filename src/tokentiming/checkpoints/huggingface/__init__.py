"""Reads checkpoints as transformers saves them, from a directory or the hub."""
