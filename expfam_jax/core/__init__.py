"""What every verb stands on: families, the Newton iteration, batching, statuses and intake."""
