"""`weft-run`: starts a job's processes, on one host or several. It never imports jax.

Each host runs one launcher (`host`), which supervises that host's processes (`workers`), each
started through `shim`, and does as the leader says (`follower`). Host 0's launcher also runs the
`leader`, which admits the hosts (`server`), starts each attempt and has a `monitor` decide what
follows from each loss. A job on one host is the same with one member.

The processes' output goes through the `console`, and they share its input through `stdin`.
"""
