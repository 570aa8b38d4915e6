"""The Python half of a PJRT client. It opens the driver, joins the job, and compiles."""

import socket
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jax_plugins.weft import _native, drivers, settings
from jax_plugins.weft.compat import backends, clients, compiling, features, meshes, mlir, table
from jax_plugins.weft.compiler import storage
from jax_plugins.weft.compiler.pipeline import compile_program
from jax_plugins.weft.drivers.program import Compiled, Program
from jax_plugins.weft.drivers.reuse import Key, ProgramCache
from jax_plugins.weft.drivers.vendor import VendorDriver
from jax_plugins.weft.errors import Unsupported, WeftError, log, set_log_level
from jax_plugins.weft.job import devices, lifecycle, stacks
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator import open_files

if TYPE_CHECKING:
    from jax_plugins.weft.job import joining
    from jax_plugins.weft.recovery import joining as recovering

compiler_versions = mlir.versions


def lone_node(devices: int, timeout: float) -> _native.Node:
    """That of a job of one process, which opens no socket."""
    alone = _native.Process(socket.gethostname(), "", 0, "", 0, False, devices)
    return _native.Node([alone], 0, _native.Endpoint(), bytes(64), None, timeout)


def _is_in_time() -> bool:
    from jax_plugins.weft.compat import initializing

    if is_late := initializing.was_set_too_late():
        set_log_level("warning")
        log.warning(
            "jax_enable_recoverability was set after jax.distributed.initialize, so this job will "
            "not outlive a process. Set it before."
        )
    return not is_late


class Backend:
    def __init__(self, options: Mapping[str, Any], store: _native.Store | None) -> None:
        self.process_index, count = int(options.get("node_id", 0)), int(options.get("num_nodes", 1))
        self.is_recoverable = (
            count > 1 and bool(options.get(backends.RECOVERABLE)) and _is_in_time()
        )
        self.has_peers = count > 1 and not self.is_recoverable
        """Whether it has peers that fail with it, and that it must leave together with."""
        self.started = False
        self.shut_down = False  # It has been through JAX's shutdown barrier.
        self.released = False  # JAX has let go of its client.
        self._partition = int(options["partition_index"]) if "partition_index" in options else None
        self._takes_name = bool(options.get(backends.TAKES_NAME))
        self._joiner = self._make_joiner(store, count) if count > 1 else None
        lifecycle.adopt(self)
        try:
            self._start()
        except BaseException as error:
            if self._joiner is not None:
                if isinstance(error, Exception):
                    # JAX may abort this process before the exception is printed.
                    log.error("%s", str(error).removeprefix("weft: "))
                self._joiner.report(error)
            raise

    def _make_joiner(
        self, store: _native.Store | None, count: int
    ) -> "joining.Joiner | recovering.Joiner":
        from jax_plugins.weft.job import applicant, joining

        own = applicant.Applicant(self.process_index, self._partition, count)
        if self.is_recoverable:
            from jax_plugins.weft.recovery import joining as recovering

            return recovering.Joiner(store, own, count)
        if store is None:
            raise WeftError(f"num_nodes is {count}, but the client has no key-value store")
        return joining.Joiner(store, own, count)

    def _start(self) -> None:
        set_log_level("warning")
        for message in settings.unknown_names():
            log.warning(message)
        self.settings = settings.read()
        set_log_level(self.settings.log)
        _native.set_log_level(settings.LOG_LEVELS.index(self.settings.log))
        settings.check_tls(self.settings)
        open_files.raise_limit()
        self._driver = driver = drivers.open_driver(self.settings)
        if self._joiner is None:
            self.node = lone_node(len(driver.descriptions), self.settings.timeout)
            described, first = devices.describe_alone(driver.descriptions, self._partition), 0
            topology = pb.Topology(processes=[pb.Process(devices=[{}] * len(described))])
        else:
            stacks.offer()
            chips = driver.chips if isinstance(driver, VendorDriver) else []
            self.node, topology = self._joiner.join(self.settings, driver, chips)
            devices.warn_of_shared_chips(topology, self.process_index)
            described = devices.describe(topology, self.process_index)
            first = sum(len(each.devices) for each in topology.processes[: self.process_index])
        if self.settings.metrics:
            from jax_plugins.weft.job import metrics

            metrics.serve(self.settings.metrics, self.node, topology, self.process_index)
        driver.attach(self.node, first)
        self._device_count = len(described)
        self._programs = ProgramCache(driver.target.library)
        if len({attributes["slice_index"] for _, attributes in described}) > 1:
            meshes.allow_several_slices()
        self._version = shown = backends.VERSION + driver.identity
        self.platform = table.platform_of(driver.client) if self._takes_name else "weft"
        if self._takes_name:
            # Libraries read a GPU's toolkit version off its end.
            shown += f"\n{driver.client.platform_version}"
        features.enable(self.platform, driver.lowers_like, driver.client)
        self.client = _native.Client(self.node, driver.native, self, described, shown)
        if self._joiner is not None:
            self._joiner.attach(self.client)
        self.started = True
        lifecycle.sweep()

    def release(self, now: bool) -> None:
        self.released = True
        if not now:
            return
        lifecycle.sweep()

    def close(self) -> None:
        if self.started:
            self._driver.close()
        if self._joiner is not None:
            self._joiner.close()

    def status(self) -> dict[str, Any]:
        return self.node.status()

    def drivers_topology(self) -> str:
        """For the compile cache's key."""
        return clients.cache_key_of(list(dict.fromkeys(self._driver.devices.values())))

    def compile(self, code: bytes, format_: str, options: bytes) -> Program:
        if format_ != "mlir":
            raise Unsupported(f"programs must be StableHLO, in the format 'mlir', not {format_!r}")
        options, callbacks = compiling.take_callbacks(options)
        key = self._programs.key_of_code(code, options)
        if (compiled := self._programs.find(key)) is None:
            with compiling.callers_settings():
                artifact = compile_program(code, options, self._driver.target, self.settings.dump)
            compiled = self._programs.prepare(key, artifact)
        return self._load(key, compiled, options, callbacks)

    def load(self, serialized: bytes, options: bytes) -> Program:
        artifact = storage.unpack(serialized, self._version)
        options, callbacks = compiling.take_callbacks(options or artifact.compile_options)
        key = self._programs.key_of_artifact(artifact, options)
        compiled = self._programs.find(key) or self._programs.prepare(key, artifact)
        return self._load(key, compiled, options, callbacks)

    def _load(
        self, key: Key | None, compiled: Compiled, options: bytes, callbacks: Sequence[Any]
    ) -> Program:
        program = Program(
            self._driver, self._device_count, compiled, options, callbacks, self._version
        )
        self._programs.keep(key, compiled)
        return program
