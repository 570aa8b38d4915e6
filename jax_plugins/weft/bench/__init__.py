"""The network test: `python -m jax_plugins.weft.bench`. docs/network-test.md describes it."""
