"""The OpenAI-compatible HTTP API. It calls the engine and contains no decoding logic."""
