"""Benchmarks, replay of recorded completions, and the output equivalence check."""
