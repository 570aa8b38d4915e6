"""`pjrt_inspect cluster`: asks each process of a running job what it is doing."""
