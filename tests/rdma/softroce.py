"""A virtual machine with Soft-RoCE adapters, which sees this machine's files and has no network.

It boots Debian's kernel under QEMU's emulation, so it needs neither root nor KVM. guest.sh says
what adapters it has.
"""

import functools
import itertools
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
KERNEL = HERE.parent.parent / "build" / "rdma-kernel"
ADDRESS = "10.77.0.1"

PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "cpio": "cpio",
    "depmod": "kmod",
    "rdma": "iproute2",
    "setpriv": "util-linux",
}
FILES = {
    "/usr/include/infiniband/verbs.h": "libibverbs-dev",
    "/etc/libibverbs.d/rxe.driver": "ibverbs-providers",
}


def find_tool(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def why_unavailable():
    """What this machine lacks to boot the guest, or None."""
    if platform.machine() != "x86_64" or not find_tool("apt-get"):
        return "the Soft-RoCE machine needs Debian on x86-64"
    missing = [package for tool, package in PACKAGES.items() if not find_tool(tool)]
    missing += [package for path, package in FILES.items() if not Path(path).exists()]
    if missing:
        return f"the Soft-RoCE machine needs: apt install {' '.join(missing)}"
    if not KERNEL.exists() and not _kernel_package():
        return "apt does not know Debian's linux-image-amd64: run apt update"
    return None


def _output(*command, **options):
    result = subprocess.run(command, capture_output=True, **options)
    if result.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{result.stderr.decode()}")
    return result.stdout


@functools.cache
def _kernel_package():
    command = ["apt-cache", "depends", "linux-image-amd64"]
    found = re.search(r"linux-image-\d\S+", subprocess.getoutput(shlex.join(command)))
    return found and found[0]


def unpack_kernel():
    """Unpacks the kernel's package into KERNEL, once, and returns the kernel's release."""
    if not KERNEL.exists():
        KERNEL.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=KERNEL.parent) as scratch:
            tree = Path(scratch, "tree")
            _output("apt-get", "download", _kernel_package(), cwd=scratch)
            _output("dpkg-deb", "-x", next(Path(scratch).glob("*.deb")), tree)
            if not (tree / "lib").exists():
                (tree / "lib").symlink_to("usr/lib")
            _output(find_tool("depmod"), "-b", tree, next(tree.glob("lib/modules/*")).name)
            tree.rename(KERNEL)
    return next(KERNEL.glob("lib/modules/*")).name


def _make_initrd(folder, release):
    tree = folder / "initrd"
    for name in ("bin", "host", "modules"):
        (tree / name).mkdir(parents=True)
    shutil.copy(find_tool("busybox"), tree / "bin")
    shutil.copy(HERE / "init.sh", tree / "init")
    shutil.copy(HERE / "guest.sh", tree)
    (tree / "init").chmod(0o755)
    query = [find_tool("modprobe"), "-d", KERNEL, "-S", release, "--show-depends", "-a"]
    steps = _output(*query, "virtio_pci", "9pnet_virtio", "9p").decode()
    modules = dict.fromkeys(map(Path, re.findall(r"^insmod (.+?) *$", steps, re.MULTILINE)))
    for module in modules:
        shutil.copy(module, tree / "modules")
    (tree / "modules" / "order").write_text("".join(f"{module.name}\n" for module in modules))
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    initrd = folder / "initrd.cpio"
    initrd.write_bytes(_output("cpio", "-o", "-H", "newc", input=names.encode(), cwd=tree))
    return initrd


def _share(tag, path, *options):
    basic = ["local", f"path={path}", f"mount_tag={tag}", "security_model=none", "multidevs=remap"]
    return "-virtfs", ",".join([*basic, *options])


class Machine:
    """Boots on entering a `with` block. `folder` holds its files and its console.log."""

    def __init__(self, folder):
        self._folder = folder
        self._jobs = folder / "jobs"
        self._numbers = itertools.count()

    def __enter__(self):
        release = unpack_kernel()
        self._jobs.mkdir()
        command = [
            *("setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"),
            # Emulated `rep movsb` is very slow, and libc uses it if the CPU has erms.
            *("-accel", "tcg", "-cpu", "Haswell-noTSX,-erms", "-smp", "2", "-m", "3G"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"),
            *("-kernel", KERNEL / "boot" / f"vmlinuz-{release}"),
            *("-initrd", _make_initrd(self._folder, release)),
            *("-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
            *_share("root", "/", "readonly=on"),
            *_share("kernel", KERNEL, "readonly=on"),
            *_share("jobs", self._jobs),
        ]
        with open(self._folder / "console.log", "wb") as log:
            self._qemu = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        self._await("ready", 180)
        return self

    def __exit__(self, *_):
        self._qemu.kill()
        self._qemu.wait()

    def install(self, program):
        """Copies a program to where any user of the guest can run it, and returns that path."""
        shutil.copy(program, self._jobs)
        self.run(["install", "-m", "755", program.name, "/run/"]).check_returncode()
        return f"/run/{program.name}"

    def run(self, command, env=None, timeout=300):
        """Runs a command as the guest's root. The result's stdout includes stderr."""
        return self.start(command, env, timeout)()

    def start(self, command, env=None, timeout=300):
        """As `run`, but returns at once, with a function that waits for the result."""
        job = f"job{next(self._numbers)}"
        settings = [f"{name}={value}" for name, value in (env or {}).items()]
        words = ["timeout", "-s", "KILL", timeout, "env", *settings, *command]
        (self._jobs / f"{job}.sh").write_text(shlex.join(map(str, words)))
        self._qemu.stdin.write(f"{job}\n".encode())
        self._qemu.stdin.flush()
        return functools.partial(self._result, job, command, timeout)

    def _result(self, job, command, timeout):
        self._await(f"{job}.done", timeout + 30)
        status = int((self._jobs / f"{job}.status").read_text())
        output = (self._jobs / f"{job}.out").read_text(errors="replace")
        return subprocess.CompletedProcess(command, status, output)

    def _await(self, name, timeout):
        deadline = time.monotonic() + timeout
        while not (self._jobs / name).exists():
            if self._qemu.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                console = (self._folder / "console.log").read_text(errors="replace")
                raise RuntimeError(f"the guest stopped before '{name}'. Its console:\n{console}")
            time.sleep(0.1)


# Lets CI fetch the kernel while it does other work.
if __name__ == "__main__":
    print(why_unavailable() or unpack_kernel())
