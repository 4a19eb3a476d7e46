"""Reads models from Ollama's store."""
