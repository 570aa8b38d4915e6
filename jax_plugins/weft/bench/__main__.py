from jax_plugins.weft.bench.cli import main

main(prog_name="python -m jax_plugins.weft.bench")
