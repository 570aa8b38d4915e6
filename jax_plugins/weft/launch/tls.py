"""TLS between launchers, for a job that has WEFT_TLS=on."""

import functools
import ssl

from jax_plugins.weft import memfd
from weft_coordinator import tls


@functools.cache
def context(token: str, *, server: bool) -> ssl.SSLContext:
    """Each side proves that it has the job's secret."""
    made, own = tls.trusting(token, server=server), tls.identity(token)
    # `ssl` takes a key only from a file. This one has no name.
    with open(memfd.create("weft-tls"), "wb", buffering=0) as file:
        file.write(own.certificate + own.key)
        made.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return made
