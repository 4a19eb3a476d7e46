"""The measurements of docs/benchmarks.md. `python -m benchmarks --help` lists them."""
