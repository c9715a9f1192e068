"""Generalised linear models: `glm`, its links and its formulas."""
