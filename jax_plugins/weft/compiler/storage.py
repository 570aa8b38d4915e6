"""A serialized executable: a line that says what made it, a checksum, and the artifact.

JAX treats an error from loading one as a miss in its compile cache.
"""

import hashlib

from jax_plugins.weft.compiler.artifact_pb2 import Artifact
from jax_plugins.weft.errors import WeftError

# Raise it when an artifact's meaning changes between releases of the same version.
_FORMAT = 6


def _heading(version: str) -> bytes:
    return f"weft executable {_FORMAT}; {version}\n".encode()


def pack(artifact: Artifact, version: str) -> bytes:
    body = artifact.SerializeToString()
    return _heading(version) + hashlib.sha256(body).digest() + body


def unpack(serialized: bytes, version: str) -> Artifact:
    heading = _heading(version)
    if not serialized.startswith(heading):
        raise WeftError(f"this serialized executable was not made by {version}. Compile it again.")
    start = len(heading) + hashlib.sha256().digest_size
    if hashlib.sha256(serialized[start:]).digest() != serialized[len(heading) : start]:
        raise WeftError("this serialized executable is corrupt. Compile it again.")
    return Artifact.FromString(serialized[start:])
