"""The sources of draft tokens that the `tree` method ranks together."""
