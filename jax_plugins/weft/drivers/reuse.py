"""Lets a recoverable job run a program on any devices, once it is compiled for that many.

An artifact numbers devices by their place in the program, and JAX lowers a program alike for all
meshes of one shape. So what was compiled is found by the code and by the options, less the
assignment of devices. The one exception is a plan that depends on a collective library's islands.
"""

import hashlib
import weakref

import jax
from jax.extend.backend import register_backend_cache

from jax_plugins.weft.compat import clients, mlir
from jax_plugins.weft.compiler.artifact_pb2 import Artifact
from jax_plugins.weft.compiler.library import Library
from jax_plugins.weft.drivers.program import Compiled

# How many programs are kept with no executable that uses them. JAX drops those of a function that
# is defined afresh for each step.
_LATEST = 16
# These name a Python object by its address, and call it while the program is compiled.
_COMPILE_TIME_CALLS = (b"CustomSPMDPartitioning", b"InspectSharding")
# XLA's field 9, allow_in_place_mlir_modification. jaxlib sets it to compile, but not to load.
_MAY_MODIFY = b"\x48\x01"

# The digests of the code and of the options, and the islands.
Key = tuple[str, str, tuple[int, ...]]


def _is_enabled() -> bool:
    return bool(jax.config.values["jax_enable_recoverability"])


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _without_locations(code: bytes) -> bytes:
    """They include the callers of whichever line made JAX trace the function."""
    with mlir.make_ir_context():
        # It stays in the portable dialect. Converting it would take three times as long.
        module = mlir.ir.Module.parse(code)
        mlir.run_passes(module, "strip-debuginfo")
        return mlir.to_bytes(module)


class ProgramCache:
    """Its keys are None for a program that is not to be reused."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._entries = weakref.WeakValueDictionary[Key, Compiled]()
        self._latest: list[Compiled] = []
        register_backend_cache(self, "weft's programs")

    def key_of_code(self, code: bytes, options: bytes) -> Key | None:
        if not _is_enabled() or any(call in code for call in _COMPILE_TIME_CALLS):
            return None
        try:
            return self._key(_digest(_without_locations(code)), options)
        except mlir.ir.MLIRError:
            return None  # The compiler says what is wrong with it.

    def key_of_artifact(self, artifact: Artifact, options: bytes) -> Key | None:
        """Only one that was compiled for reuse says what its code was."""
        code, has_parts, _ = artifact.fingerprint.partition("-")
        return self._key(code, options) if has_parts and _is_enabled() else None

    def _key(self, code: str, options: bytes) -> Key:
        parsed = clients.parse_options(options + _MAY_MODIFY)
        islands = self._library.islands(options, parsed.num_replicas * parsed.num_partitions)
        return code, _digest(parsed.SerializeAsString()), tuple(islands)

    def find(self, key: Key | None) -> Compiled | None:
        return None if key is None else self._entries.get(key)

    @staticmethod
    def prepare(key: Key | None, artifact: Artifact) -> Compiled:
        """An entry for an artifact that is yet to be loaded."""
        if key is not None:
            artifact.fingerprint = f"{key[0]}-{_digest(repr(key).encode())}"
        return Compiled(artifact, is_shared=key is not None)

    def keep(self, key: Key | None, compiled: Compiled) -> None:
        if key is not None:
            self._entries[key] = compiled
            others = [each for each in self._latest if each is not compiled]
            self._latest = [compiled, *others][:_LATEST]

    def cache_clear(self) -> None:
        """jax.clear_caches calls this."""
        self._entries.clear()
        self._latest = []
