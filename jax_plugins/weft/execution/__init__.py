"""Loading a compiled artifact onto this process's devices, and running it."""
