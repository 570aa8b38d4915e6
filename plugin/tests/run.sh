#!/usr/bin/env bash
# Builds the C++ tests into build/core-FLAVOUR and runs them.
#
#   run.sh plain|address|thread [--build-only | doctest options]
#
# `address` is AddressSanitizer with UndefinedBehaviorSanitizer. Exits with 77 if doctest is missing.
set -euo pipefail

flavour=${1:-plain}
case $flavour in
  plain) flags='' options=(-DCMAKE_BUILD_TYPE=Release) ;;
  address) flags=-O1 options=("-DWEFT_SANITIZE=address,undefined") ;;
  thread) flags=-O1 options=(-DWEFT_SANITIZE=thread) ;;
  *)
    echo "run.sh: unknown flavour '$flavour'. Choose plain, address or thread." >&2
    exit 2
    ;;
esac
if command -v ccache >/dev/null; then options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
if command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi

root=$(cd "$(dirname "$0")/../.." && pwd)
build=$root/build/core-$flavour
mkdir -p "$build"
# With no absolute path in an object, every clone shares ccache's copy of it.
export CCACHE_BASEDIR=$root
options+=("-DCMAKE_CXX_FLAGS=$flags \"-ffile-prefix-map=$root=.\"")
(
  flock 9
  cmake -S "$root/plugin" -B "$build" -DWEFT_WERROR=ON "${options[@]}"
  if grep -q doctest_DIR-NOTFOUND "$build/CMakeCache.txt"; then exit 77; fi
  cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
) 9>"$build/lock"
if [[ ${2:-} == --build-only ]]; then exit 0; fi

command=("$build/tests/weft_tests" "${@:2}")
# ThreadSanitizer before GCC 14 can't cope with the address randomisation of recent kernels.
if [[ $flavour == thread ]] && setarch -R true 2>/dev/null; then
  command=(setarch -R "${command[@]}")
fi
exec "${command[@]}"
