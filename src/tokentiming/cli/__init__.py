"""The CLI commands. Each imports the engine lazily, so that `--help` is fast."""
