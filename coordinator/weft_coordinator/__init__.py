"""The gRPC service through which the processes of a weft job find each other.

This package never imports JAX.
"""

from weft_coordinator.client import Client, CoordinatorError
from weft_coordinator.server import Server

__all__ = ["Client", "CoordinatorError", "Server"]
