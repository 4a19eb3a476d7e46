"""The implementations of `Backend`, one package for each way to run a model."""
