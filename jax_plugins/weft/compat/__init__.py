"""Every private jax or jaxlib name that weft uses, and every difference between versions."""
