from jax_plugins.weft.bench.cli import start

start()
