"""Detection and screening metrics in NumPy. Nothing here runs a model or imports JAX."""
