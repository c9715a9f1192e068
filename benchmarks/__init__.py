"""Timings beside the peers. Run them with `benchmarks/run`."""
