"""The special functions in JAX alone. `expfam_jax.special` adds NumPy in and out."""
