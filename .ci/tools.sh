# Installs and finds the tools of .ci/run.
# shellcheck shell=bash

PATH=$PATH:/usr/sbin:/sbin
UV=build/ci/tools/bin/uv

as_root() {
  if ((EUID == 0)); then "$@"; else sudo --preserve-env env PATH="$PATH" "$@"; fi
}

install_packages() {
  local packages=(
    ca-certificates ccache cmake g++ git make ninja-build libssl-dev python3-dev python3-venv
    doctest-dev ibverbs-providers libibverbs-dev # C++ tests
    iproute2 nftables procps util-linux          # network namespaces
    busybox-static cpio kmod qemu-system-x86     # RDMA
    iptables mmdebstrap                          # containers
    openmpi-bin qemu-user
  )
  # Docker's own packages conflict with the distribution's.
  command -v dockerd >/dev/null || packages+=(docker.io)
  docker compose version &>/dev/null || packages+=(docker-compose)
  local apt=(as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq
    -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0)
  # One unreachable source fails the update, and may not be one that is needed.
  "${apt[@]}" update || true
  "${apt[@]}" install --yes --no-install-recommends --no-upgrade "${packages[@]}" >/dev/null ||
    return
  without_daemons "${apt[@]}" install --yes --no-install-recommends --no-upgrade \
    munge slurm-client slurmctld slurmd >/dev/null
}

# Runs an installation whose packages would start their services. The tests start their own.
without_daemons() {
  local policy=/usr/sbin/policy-rc.d status=0
  if [[ -e $policy ]]; then # This machine has its own rule, as containers do.
    "$@"
    return
  fi
  printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy" || return
  "$@" || status=$?
  as_root rm "$policy"
  return "$status"
}

# Prints the path of a Python of that version that has venv and its headers.
find_python() {
  local python check='import ensurepip, os, sys, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")
print(sys.executable)'
  while read -r python; do
    if "$python" -c "$check" 2>/dev/null; then return; fi
  done < <(
    type -ap "python$1" || true
    compgen -G "$(pyenv root 2>/dev/null || echo ~/.pyenv)/versions/$1.*/bin/python$1" || true
    "$UV" python find --system --managed-python "$1" 2>/dev/null || true
  )
  return 1
}

# install_pythons VERSION...
install_pythons() {
  local version
  python3 -m venv "$WORK/tools" && "$WORK/tools/bin/pip" install --quiet uv || return
  for version; do
    find_python "$version" || { "$UV" python install --no-bin "$version" && find_python "$version"; } ||
      return
  done
}
