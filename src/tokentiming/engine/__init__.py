"""Loads a target and a draft model, and runs single, streamed and batched generation."""
