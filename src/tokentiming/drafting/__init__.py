"""Draft tokens from a draft model, prompt lookup and token recycling, ranked into one tree."""
