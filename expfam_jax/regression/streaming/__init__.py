"""One regression over rows that are larger than memory, from a sample and a few passes."""
