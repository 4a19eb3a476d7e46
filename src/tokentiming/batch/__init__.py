"""Batch jobs: reading prompt files, generating completions, and resuming."""
