"""Locates and parses model files, and describes their contents independently of any kernel."""
