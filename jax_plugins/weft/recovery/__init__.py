"""A process's side of a job that outlives its processes. docs/recovery.md has the rules."""
