"""Runs a draft model or an MTP head on the text of each request."""
