"""Brings a replicated pytree up to date from the most advanced process.

The processes exchange their progress and a digest of their trees' types, in one all-gather. If all
agree, each keeps its own leaves. Otherwise they exchange the types in full, so that all come to the
same decision, and the *source* sends its arrays to those who are *behind*. Those are plain copies
between two devices, which need no compiling.
"""

import functools
import hashlib
import json
import operator
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.sharding import Mesh, NamedSharding

from jax_plugins.weft.compat import clients
from jax_plugins.weft.errors import WeftError, log

Tree = TypeVar("Tree")
Device = Any

# What each process gives to one all-gather. A longer message takes several.
_ROW_BYTES = 512
_LENGTH = struct.Struct("<I")
_SCALARS = (bool, int, float, complex)


class _Type(NamedTuple):
    """A leaf, less its value."""

    kind: str
    """"array" is replicated, "numpy" is too wide for JAX as it is set, and "python" is a scalar."""
    dtype: str
    shape: tuple[int, ...] = ()
    is_weak: bool = False
    memory: str = "device"

    def __str__(self) -> str:
        if self.kind == "python":
            return f"a Python {self.dtype}"
        return f"{self.dtype}{list(self.shape)}"

    def is_number(self) -> bool:
        return not self.shape and not self.dtype.startswith("key")

    def in_jit(self) -> tuple[str, tuple[int, ...]]:
        if self.kind == "array":
            return self.dtype, self.shape
        return str(jax.dtypes.canonicalize_dtype(self.dtype)), self.shape


class _Unusable(Exception):
    """Says what is wrong with a leaf."""


class _Team:
    """The processes that own the devices of a mesh. Each speaks through its first device."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.local = mesh.local_devices
        firsts = {each.process_index: each for each in reversed(list(mesh.devices.flat))}
        self.firsts = dict(sorted(firsts.items()))
        self.process = self.local[0].process_index if self.local else None
        line = Mesh(list(self.firsts.values()), ("rows",))
        self._rows = NamedSharding(line, jax.P("rows"))
        self._shape = (len(firsts), _ROW_BYTES // 4)
        self._gather: Any = self._compile(line) if len(firsts) > 1 else None

    def _compile(self, line: Mesh) -> Any:
        def catch_up(rows: jax.Array) -> jax.Array:
            return rows

        rows = jax.ShapeDtypeStruct(self._shape, np.uint32, sharding=self._rows)
        with jax.set_mesh(line):
            return jax.jit(catch_up, out_shardings=jax.P()).lower(rows).compile()

    def exchange(self, message: bytes) -> dict[int, bytes]:
        """Each process's message."""
        if self._gather is None:
            return dict.fromkeys(self.firsts, message)
        framed = _LENGTH.pack(len(message)) + message
        rounds = [self._all_gather(framed[:_ROW_BYTES])]
        ends = [_LENGTH.size + _LENGTH.unpack_from(row)[0] for row in rounds[0]]
        for start in range(_ROW_BYTES, max(ends), _ROW_BYTES):
            rounds.append(self._all_gather(framed[start : start + _ROW_BYTES]))
        return {
            process: row.tobytes()[_LENGTH.size : end]
            for process, row, end in zip(self.firsts, np.hstack(rounds), ends, strict=True)
        }

    def _all_gather(self, part: bytes) -> np.ndarray:
        row = np.frombuffer(part.ljust(_ROW_BYTES, b"\0"), np.uint32)[None]
        rows = jax.make_array_from_callback(self._shape, self._rows, lambda _: row)
        return np.asarray(self._gather(rows))

    def replicate(self, copies: dict[Device, jax.Array], type_: _Type) -> jax.Array:
        """An array on the whole mesh, from copies of it on one or more of this process's devices.

        jax.device_put would compare the value with those of all the job's processes.
        """
        some = next(iter(copies.values()))
        shards = [
            copies[device]
            if device in copies and copies[device].sharding.memory_kind == type_.memory
            else jax.device_put(some, clients.sharding(device, memory_kind=type_.memory))
            for device in self.local
        ]
        sharding = NamedSharding(self.mesh, jax.P(), memory_kind=type_.memory)
        array = jax.make_array_from_single_device_arrays(some.shape, sharding, shards)
        if type_.is_weak:
            return clients.weakly_typed(array, shards)
        return array


@functools.lru_cache(maxsize=64)
def _team_of(devices: Mesh | tuple[Device, ...]) -> _Team:
    return _Team(devices if isinstance(devices, Mesh) else Mesh(devices, ("devices",)))


register_backend_cache(_team_of, "weft's catch_up")


def _team(devices: Mesh | Sequence[Device]) -> _Team:
    if isinstance(devices, Mesh):
        return _team_of(devices)
    if not len(devices):
        raise WeftError("catch_up was given no devices")
    return _team_of(tuple(devices))


@functools.lru_cache(maxsize=4096)
def _array_type(dtype: Any, shape: tuple[int, ...], is_weak: bool, memory: str) -> _Type:
    return _Type("array", str(dtype), shape, is_weak, memory)


def _placement(sharding: Any, team: _Team) -> tuple[str, bool]:
    """An array's kind of memory, and whether it is already where it should be."""
    is_named = isinstance(sharding, NamedSharding)
    if not sharding.is_fully_replicated or (is_named and sharding.spec.unreduced):
        raise _Unusable(f"is not fully replicated, but has {sharding}")
    if not sharding.addressable_devices:
        raise _Unusable("is on none of that process's devices")
    return sharding.memory_kind, is_named and sharding.mesh == team.mesh


def _host_type(leaf: Any) -> _Type:
    if type(leaf) in _SCALARS:
        return _Type("python", type(leaf).__name__)
    if not isinstance(leaf, np.ndarray | np.generic):
        raise _Unusable(f"is a {type(leaf).__name__}, and not an array or a number")
    try:
        dtype = jax.typeof(leaf).dtype
    except TypeError:
        dtype = jax.dtypes.float0
    if dtype == jax.dtypes.float0:
        raise _Unusable(f"has the dtype {leaf.dtype}, which no device has")
    return _Type("array" if dtype == leaf.dtype else "numpy", str(leaf.dtype), leaf.shape)


def _survey(leaves: Sequence[Any], treedef: Any, team: _Team) -> tuple[list[_Type], list[int]]:
    """The type of each leaf, and the indices of those that can't be returned as they are."""
    types: list[_Type] = []
    misplaced = []
    placements: dict[Any, tuple[str, bool]] = {}
    try:
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, jax.Array):
                if leaf.is_deleted():
                    raise _Unusable("has been deleted. Don't donate it: a block may be run again")
                sharding = leaf.sharding
                if (placement := placements.get(sharding)) is None:
                    placement = placements[sharding] = _placement(sharding, team)
                memory, is_in_place = placement
                is_weak = getattr(leaf, "weak_type", False)
                types.append(_array_type(leaf.dtype, leaf.shape, is_weak, memory))
            else:
                types.append(_host_type(leaf))
                is_in_place = types[-1].kind == "python"
            if not is_in_place:
                misplaced.append(index)
    except _Unusable as problem:
        raise _Unusable(f"{_paths(treedef)[len(types)]} {problem}") from None
    return types, misplaced


def _why_spoilt(leaves: Sequence[Any]) -> str:
    try:
        jax.block_until_ready(leaves)
    except jax.errors.JaxRuntimeError as error:
        return f"the tree comes from a launch that failed ({str(error).strip().splitlines()[-1]})"
    return ""


def _paths(treedef: Any) -> list[str]:
    numbered = treedef.unflatten(range(treedef.num_leaves))
    return [f"tree{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(numbered)]


def _static(data: Any) -> str:
    """Only plain values are shown, since another's text may have its address."""
    if isinstance(data, tuple | list):
        return f"[{', '.join(map(_static, data))}]"
    return repr(data) if isinstance(data, (str, bytes, *_SCALARS)) else "..."


def _nodes(treedef: Any) -> Iterator[str]:
    node, children = treedef.node_data(), treedef.children()
    if node is None:
        yield "*"
    else:
        kind, data = node
        static = "" if data is None else f" with {_static(data)}"
        yield f"{kind.__name__}({len(children)}){static}"
    for child in children:
        yield from _nodes(child)


@functools.lru_cache(maxsize=16)
def _outline(treedef: Any, types: tuple[_Type, ...]) -> tuple[dict[str, Any], str]:
    """All about a tree but its values, and a digest of that."""
    outline = {"nodes": list(_nodes(treedef)), "paths": _paths(treedef), "types": types}
    return outline, hashlib.sha256(json.dumps(outline).encode()).hexdigest()


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> tuple[str, str] | None:
    """What each of two trees has, if they don't hold the same thing."""
    for one, other in ((ours, theirs), (theirs, ours)):
        known = set(other["paths"])
        if extra := next((path for path in one["paths"] if path not in known), None):
            return (extra, "no such leaf") if one is ours else (f"no leaf {extra}", "one")
    if (ours["nodes"], ours["paths"]) != (theirs["nodes"], theirs["paths"]):
        pairs = zip(ours["nodes"] + ours["paths"], theirs["nodes"] + theirs["paths"], strict=False)
        one, other = next(pair for pair in pairs if pair[0] != pair[1])
        return f"the node {one}", other
    for path, one, other in zip(ours["paths"], ours["types"], theirs["types"], strict=True):
        # A step turns a newcomer's Python scalar into any other, and a wide array into JAX's.
        if "python" in (one.kind, other.kind) and one.is_number() and other.is_number():
            continue
        is_stepped = (one.kind == "array") != (other.kind == "array")
        if one.in_jit() != other.in_jit() or not (is_stepped or one[:2] == other[:2]):
            return f"{one} as {path}", str(other)
    return None


def _check(reports: dict[int, dict[str, Any]]) -> None:
    for process, report in reports.items():
        if "problem" in report:
            raise WeftError(f"catch_up cannot go on: in process {process}, {report['problem']}.")
        report["types"] = [_Type(k, d, tuple(s), w, m) for k, d, s, w, m in report["types"]]
    first, *others = reports
    for process in others:
        if difference := _difference(reports[first], reports[process]):
            raise WeftError(
                f"catch_up was given different trees: process {first} has {difference[0]}, and "
                f"process {process} has {difference[1]}. Every process must pass the same "
                "structure, static fields, shapes and dtypes."
            )


def _encode(scalar: bool | int | float | complex) -> str:
    return hex(scalar) if isinstance(scalar, int) else np.array(scalar).tobytes().hex()


def _decode(text: str, type_: _Type) -> Any:
    if type_.dtype in ("bool", "int"):
        return int(text, 16) if type_.dtype == "int" else bool(int(text, 16))
    return np.frombuffer(bytes.fromhex(text), type_.dtype).item()


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _copies(leaf: Any, device: Device) -> dict[Device, jax.Array]:
    """This process's copies of a leaf's bits. One that is on the host is put on `device`."""
    if not isinstance(leaf, jax.Array):
        return {device: jax.device_put(np.array(leaf), device)}
    data = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    return {shard.device: shard.data for shard in data.addressable_shards}


def _finish(copies: dict[Device, jax.Array], type_: _Type, like: Any, team: _Team) -> jax.Array:
    array = team.replicate(copies, type_)
    if _is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array


def _place(leaf: Any, type_: _Type, team: _Team) -> Any:
    if type_.kind == "numpy":
        return leaf
    return _finish(_copies(leaf, team.local[0]), type_, leaf, team)


def _parcel(leaf: Any, type_: _Type, device: Device) -> jax.Array:
    """What the source sends for a leaf."""
    if type_.kind == "numpy":  # A driver needn't have 64-bit types.
        leaf = np.ascontiguousarray(leaf).reshape(-1).view(np.uint32)
    copies = _copies(leaf, device)
    some = copies.get(device, next(iter(copies.values())))
    return jax.device_put(some, clients.sharding(device, memory_kind="device"))


def _expected(like: Any, type_: _Type, sender: Device) -> jax.Array:
    """Stands for a parcel in the process that is to receive it."""
    if _is_key(like):
        data = jax.random.key_data(like)
        shape, dtype = data.shape, data.dtype
    else:
        shape, dtype = type_.shape, jnp.dtype(type_.dtype)
    if type_.kind == "numpy":
        shape, dtype = (int(np.prod(shape)) * dtype.itemsize // 4,), np.dtype(np.uint32)
    sharding = clients.sharding(sender, memory_kind="device")
    return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)


def _pairs(source: int, behind: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Senders and receivers. Each that has received goes on to send."""
    order = [source, *behind]
    for place in range(1, len(order)):
        yield order[place - (1 << place.bit_length() - 1)], order[place]


def _heal(
    leaves: list[Any], report: dict[str, Any], source: int, behind: Sequence[int], team: _Team
) -> None:
    """Replaces the leaves with those that the source has reported, if this process is behind."""
    types: list[_Type] = report["types"]
    sent = [index for index, each in enumerate(types) if each.kind != "python"]
    parcels: list[jax.Array] = []
    if team.process == source:
        parcels = [_parcel(leaves[index], types[index], team.firsts[source]) for index in sent]
    for sender, receiver in _pairs(source, behind):
        target = clients.sharding(team.firsts[receiver], memory_kind="device")
        if team.process == sender:
            jax.device_put(parcels, target)
        elif team.process == receiver:
            expected = [_expected(leaves[i], types[i], team.firsts[sender]) for i in sent]
            # A copy that fails must raise here, before anyone takes its result for progress.
            parcels = jax.block_until_ready(jax.device_put(expected, target))
    if team.process not in behind:
        return
    for index, parcel in zip(sent, parcels, strict=True):
        type_ = types[index]
        if type_.kind == "numpy":
            array = np.array(parcel).view(type_.dtype).reshape(type_.shape)
            leaves[index] = array[()] if isinstance(leaves[index], np.generic) else array
        else:
            leaves[index] = _finish({team.local[0]: parcel}, type_, leaves[index], team)
    for index, text in report["scalars"]:
        leaves[index] = _decode(text, types[index])


def prepare_catch_up(devices: Mesh | Sequence[Device]) -> None:
    """Compiles the one small program that `catch_up` runs, and involves no other process.

    With `jax_enable_recoverability`, that serves for any devices of as many processes.
    """
    with jax.disable_jit(False):
        _team(devices)


def catch_up(tree: Tree, progress: int, devices: Mesh | Sequence[Device]) -> tuple[Tree, int]:
    """Returns the tree and the progress of the most advanced process, bit for bit.

    Every process that owns one of `devices` must call this, as at the top of a `live_devices`
    block. No other process or device is involved.

    Processes with equal progress are trusted to have equal values, and keep their own. Those that
    are behind get the tree of the first process among the most advanced. So all must start from the
    same values, as from one seed: a newcomer at 0 is not healed by survivors who are still at 0. If
    only one process has the initial values, start the others at -1. A process whose tree comes
    from a launch that failed is behind those of equal progress.

    Args:
      tree: Its leaves are Python scalars, NumPy arrays, and JAX arrays that are fully replicated on
        any devices. It is never changed or donated. The result may share its buffers, so don't
        donate that either.
      progress: An integer that goes up whenever the tree changes, such as the number of the step.
      devices: A mesh, or devices for a mesh with the one axis "devices". Pass the mesh that the
        step runs on, and its results need no work.

    Returns:
      The tree, with its arrays replicated on the mesh, and the progress. Python scalars stay so,
      and so does a NumPy array that JAX would narrow, such as a float64 without `jax_enable_x64`.

    Raises:
      WeftError: In every process, if a leaf is none of the above, or if the trees differ in
        structure, static fields, shape or dtype.
    """
    with jax.transfer_guard("allow"), jax.disable_jit(False):
        return _catch_up(tree, progress, _team(devices))


def _catch_up(tree: Tree, progress: int, team: _Team) -> tuple[Tree, int]:
    if team.process is None:
        raise WeftError("catch_up was called by a process that owns none of its devices")
    try:
        leaves, treedef = jax.tree.flatten(tree)
        if not hasattr(progress, "__index__") or np.ndim(progress):
            raise _Unusable(f"the progress is {progress!r}, and not an integer")
        types, misplaced = _survey(leaves, treedef, team)
        report, digest = _outline(treedef, tuple(types))
        progress, spoilt = operator.index(progress), _why_spoilt(leaves)
    except Exception as problem:  # The others are waiting, and must hear of it.
        report, digest, progress, spoilt = {"problem": str(problem)}, "", 0, ""

    states = team.exchange(f"{progress:x} {not spoilt:d} {digest}".encode())
    is_level = bool(digest) and not spoilt and len(set(states.values())) == 1
    if is_level and not misplaced:
        return jax.tree.unflatten(treedef, leaves), progress

    behind = []
    if not is_level:
        reached = {p: [int(word, 16) for word in state.split()[:2]] for p, state in states.items()}
        source = max(reached, key=reached.__getitem__)
        progress = reached[source][0]
        # One whose leaves differ only in form takes the source's, so that all run the same step.
        behind = [process for process, state in states.items() if state != states[source]]
        if spoilt and team.process == source:
            report = {"problem": f"{spoilt}, and no process is as advanced with a sound one"}
        elif spoilt:
            log.warning("%s, so this process takes process %d's.", spoilt, source)
        elif digest and team.process == source:
            scalars = [(i, _encode(x)) for i, x in enumerate(leaves) if type(x) in _SCALARS]
            report = {**report, "scalars": scalars}
        messages = team.exchange(zlib.compress(json.dumps(report).encode()))
        reports = {process: json.loads(zlib.decompress(text)) for process, text in messages.items()}
        _check(reports)
    # Or JAX would narrow a 64-bit array that was made under that setting.
    with jax.enable_x64(True):
        if behind:
            _heal(leaves, reports[source], source, behind, team)
        if team.process not in behind:
            for index in misplaced:
                leaves[index] = _place(leaves[index], types[index], team)
    return jax.tree.unflatten(treedef, leaves), progress
