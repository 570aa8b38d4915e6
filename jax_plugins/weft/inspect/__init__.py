"""The `pjrt_inspect` command."""
