"""Maximum likelihood for complete data: summaries, `fit` and its result."""
