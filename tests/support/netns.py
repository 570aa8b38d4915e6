"""Several hosts on one machine, as network namespaces on a private bridge.

    with netns.network(2, decoy=True) as net:
        a, b = net.hosts
        subprocess.run([*b.prefix, "curl", a.endpoint(8000)])

Each host has its own interfaces, hostname, /etc/hosts and /dev/shm, and no route or name server
beyond the bridge. A namespace has no name: it is held open by a process that reads a pipe from
this one, so networks never collide and none outlives the test run, however that ends.
"""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

INTERFACE, SECOND_INTERFACE = "eth0", "eth1"
SUBNET4, SUBNET6 = "10.77.0.0/24", "fd77::/64"
DECOY_INTERFACE = "decoy0"
DECOY4, DECOY6 = "172.17.0.1", "fd17::1"

_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"
_UNLIMITED = "htb rate 100gbit burst 16mb cburst 16mb quantum 65536"
_LOCALHOST = "127.0.0.1 localhost\n::1 localhost\n"
# Run in a fresh mount namespace, with the host's folder as $0 and the command after it.
_MOUNT_AND_RUN = """set -e
mount --bind "$0/hosts" /etc/hosts
[ ! -e /etc/resolv.conf ] || mount --bind "$0/resolv.conf" /etc/resolv.conf
mount --bind "$0/shm" /dev/shm
mount -t sysfs sysfs /sys
exec "$@"
"""


def _tbf(rate, burst="256kb"):
    return f"tbf rate {rate} burst {burst} latency 50ms"


def _need(*programs):
    for program in programs:
        if not shutil.which(program, path=_PATH):
            pytest.skip(f"needs `{program}`: install iproute2, nftables and util-linux")


class _Namespace:
    def __init__(self, stack):
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        stack.enter_context(holder)
        if not holder.stdout.readline():
            pytest.skip(f"cannot make a namespace: {holder.stderr.read().decode().strip()}")
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts"]
        stack.callback(self._kill_members)

    def run(self, *lines):
        script = "\n".join(lines)
        command = [*self.enter, "sh", "-ec", script]
        done = subprocess.run(command, env={"PATH": _PATH}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"network setup failed: {done.stderr.strip()}\nin:\n{script}")

    def _kill_members(self):
        """Ends whatever the test left running in here, which would keep the namespace alive."""
        own = os.readlink(f"/proc/{self.pid}/ns/net")
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == own:
                    os.kill(int(pid), signal.SIGKILL)


@dataclasses.dataclass(frozen=True)
class Host:
    index: int
    hostname: str
    ipv4: str | None
    ipv6: str | None
    prefix: list[str]
    """Goes before a command to run it on this host. The command keeps the pid and directory."""

    @property
    def address(self):
        return self.ipv4 or self.ipv6

    def endpoint(self, port):
        return f"{self.ipv4}:{port}" if self.ipv4 else f"[{self.ipv6}]:{port}"


class Network:
    """The hosts and the switch between them. Made by `network`."""

    def __init__(self, stack, switch, spaces, hosts):
        self._stack = stack
        self._switch = switch
        self._spaces = spaces
        self._drops = set()
        self._rate = None
        self._link_rates = {}
        self.hosts = hosts

    def container(self, host, shm_bytes):
        """A host that differs from `host` only in having a /dev/shm of its own."""
        script = f"mount -t tmpfs -o size={shm_bytes} tmpfs /dev/shm && echo && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen([*host.prefix, "sh", "-c", script], **pipes)
        assert self._stack.enter_context(holder).stdout.readline()
        enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount"]
        return dataclasses.replace(host, prefix=enter)

    def shape(self, rate):
        """Limits what each host receives to `rate`, in tc's units: "100mbit", "1gbit"."""
        self._rate = rate
        self._load_rates(self.hosts)

    def add_interface(self, *, subnet="10.78.0", first=1, same_switch=False, rate=None):
        """Gives each host an eth1, on a switch of its own unless `same_switch`. Returns their
        addresses, which count from `first`. `rate` limits what each receives there."""
        bridge = "bridge0" if same_switch else "bridge1"
        if not same_switch:
            self._switch.run("ip link add bridge1 type bridge", "ip link set bridge1 up")
        addresses = [f"{subnet}.{first + host.index}" for host in self.hosts]
        for i, (space, address) in enumerate(zip(self._spaces, addresses, strict=True)):
            self._switch.run(
                f"ip link add second{i} type veth peer name {SECOND_INTERFACE} netns {space.pid}",
                f"ip link set second{i} master {bridge} up",
                *([f"tc qdisc add dev second{i} root {_tbf(rate)}"] if rate else []),
            )
            space.run(*_add_addresses(SECOND_INTERFACE, address, None))
        return addresses

    def run(self, host, *lines):
        """Runs shell commands in that host's network."""
        self._spaces[host.index].run(*lines)

    def traffic(self, host):
        """The bytes that each of its interfaces has received and sent."""
        lines = Path(f"/proc/{self._spaces[host.index].pid}/net/dev").read_text().splitlines()
        rows = (line.replace(":", " ").split() for line in lines[2:])
        return {row[0]: (int(row[1]), int(row[9])) for row in rows}

    def limit_flows(self, port, rate):
        """In place of `shape`, gives each direction of each TCP connection that the hosts now have,
        to or from `port`, a `rate` of its own."""
        _need("tc")
        for host in self.hosts:
            device = f"dev port{host.index}"
            lines = [f"tc qdisc delete {device} root 2>/dev/null || true"]
            lines.append(f"tc qdisc add {device} root handle 1: htb")
            for number, (own, peers) in enumerate(self.connections(host, port), 1):
                lines += [
                    f"tc class add {device} parent 1: classid 1:{number} {_UNLIMITED}",
                    f"tc qdisc add {device} parent 1:{number} {_tbf(rate, '72kb')}",
                    f"tc filter add {device} parent 1: protocol ip priority 1 u32 match ip dport "
                    f"{own} 0xffff match ip sport {peers} 0xffff flowid 1:{number}",
                ]
            self._switch.run(*lines)

    def shape_link(self, sender, receiver, rate, *, both_ways=True):
        """Gives what goes between two hosts a rate of its own, whatever `shape` gives the rest.
        A `rate` of None undoes it."""
        for a, b in [(sender, receiver), (receiver, sender)][: 1 + both_ways]:
            self._link_rates[a.index, b.index] = rate
            self._load_rates([b])

    def _load_rates(self, receivers):
        _need("tc")
        self._switch.run(*(line for host in receivers for line in self._queues(host)))

    def _queues(self, receiver):
        port = f"dev port{receiver.index}"
        rates = {h.index: self._link_rates.get((h.index, receiver.index)) for h in self.hosts}
        yield f"tc qdisc delete {port} root 2>/dev/null || true"
        if not any(rates.values()):
            if self._rate:
                yield f"tc qdisc add {port} root {_tbf(self._rate)}"
            return
        # HTB only sorts the packets: into class 1:1, or into one for each sender that has a rate.
        yield f"tc qdisc add {port} root handle 1: htb default 1"
        classes = {1: self._rate} | {2 + index: rate for index, rate in rates.items() if rate}
        for number, rate in classes.items():
            yield f"tc class add {port} parent 1: classid 1:{number} {_UNLIMITED}"
            if rate:
                yield f"tc qdisc add {port} parent 1:{number} {_tbf(rate)}"
        for sender in (h for h in self.hosts if rates[h.index]):
            sources = ("ip", "ip", sender.ipv4), ("ipv6", "ip6", sender.ipv6)
            for priority, (protocol, header, address) in enumerate(sources, 1):
                if address:
                    yield (
                        f"tc filter add {port} parent 1: protocol {protocol} priority {priority} "
                        f"u32 match {header} src {address} flowid 1:{2 + sender.index}"
                    )

    def drop(self, host=None, port=None):
        """Silently discards packets to and from a host, a TCP port, or that port on that host."""
        self._drops |= self._matches(host, port)
        self._load_rules()

    def separate(self, first, second):
        """Silently discards packets between two hosts. `undrop()` undoes it."""
        pairs = (first, second), (second, first)
        self._drops |= {f'iifname "port{a.index}" oifname "port{b.index}"' for a, b in pairs}
        self._load_rules()

    def forget(self, host, port):
        """As a firewall on that host that loses its state: the connections that it now has, to
        or from `port` on any host, are reset at their next packet. New ones get through."""
        self._reject(
            host, [f"tcp dport {a} tcp sport {b}" for a, b in self.connections(host, port)]
        )

    def abort(self, host, port):
        """Has that host's kernel reset those connections at once."""
        if not self.connections(host, port, "--kill"):
            pytest.skip("this kernel can't destroy a socket")

    def connections(self, host, port, *options, address=None):
        """The local and the remote port of each that the host has, to or from `port`, on all its
        addresses or on one."""
        _need("ss")
        chosen = "state", "established", f"( sport = :{port} or dport = :{port} )"
        chosen += ("src", address) if address else ()
        listing = [*host.prefix, "ss", "-Htn", *options, *chosen]
        lines = subprocess.check_output(listing, env={"PATH": _PATH}, text=True).splitlines()
        return [[int(end.rpartition(":")[2]) for end in line.split()[2:4]] for line in lines]

    def reject(self, first, second):
        """Answers every TCP packet between two hosts with a reset, but for JAX's own service."""
        for host, other in (first, second), (second, first):
            self._reject(host, [f"ip saddr {other.ipv4} meta l4proto tcp"])

    def unreject(self):
        for host in self.hosts:
            subprocess.run([*host.prefix, "nft", "flush ruleset"], env={"PATH": _PATH}, check=True)

    @staticmethod
    def _reject(host, matches):
        _need("nft")
        rules = "tcp flags rst accept; tcp sport 1234 accept; tcp dport 1234 accept; "
        rules += "".join(f"{match} reject with tcp reset; " for match in matches)
        table = f"table inet f {{ chain input {{ type filter hook input priority 0; {rules}}}; }}"
        subprocess.run([*host.prefix, "nft", table], env={"PATH": _PATH}, check=True)

    def undrop(self, host=None, port=None):
        """Undoes the `drop` with the same arguments; with none, every drop."""
        self._drops -= self._matches(host, port) if host or port else set(self._drops)
        self._load_rules()

    @staticmethod
    def _matches(host, port):
        if not (host or port):
            raise ValueError("give a host, a port or both")
        return {
            (f'{link} "port{host.index}" ' if host else "") + (f"tcp {end} {port}" if port else "")
            for link, end in (("iifname", "sport"), ("oifname", "dport"))
        }

    def _load_rules(self):
        _need("nft")
        rules = "".join(f"{match} drop; " for match in sorted(self._drops))
        chain = f"chain forward {{ type filter hook forward priority 0; {rules}}}"
        self._switch.run("nft -f - <<END", "flush ruleset", "table bridge f {", chain, "}", "END")


def _add_addresses(interface, ipv4, ipv6):
    if ipv4:
        yield f"ip address add {ipv4}/24 dev {interface}"
    if ipv6:
        yield f"ip address add {ipv6}/64 dev {interface} nodad"
    else:
        yield f"echo 1 > /proc/sys/net/ipv6/conf/{interface}/disable_ipv6 || true"
    yield f"ip link set {interface} up"


@contextlib.contextmanager
def network(count, *, family="ipv4", decoy=False, hostnames=None, etc_hosts=None, rate=None):
    """Yields a `Network` of `count` hosts, or skips the test where namespaces can't be made.

    family: "ipv4", "ipv6" or "dual". Host i is 10.77.0.(i+1) or fd77::(i+1) on eth0.
    decoy: lists an interface before eth0 that leads nowhere and has one address on every host.
    hostnames: one for each host; host0, host1, ... by default.
    etc_hosts: for each host, its /etc/hosts after the localhost lines ("" resolves no hostname).
        By default, and for an entry of None, every hostname resolves to its real addresses.
    rate: see `Network.shape`.
    """
    v4, v6 = {"ipv4": (True, False), "ipv6": (False, True), "dual": (True, True)}[family]
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    _need("ip", "unshare", "nsenter")

    with contextlib.ExitStack() as stack:
        # In memory, because each host's /dev/shm is a folder in here.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        switch = _Namespace(stack)
        switch.run("ip link add bridge0 type bridge", "ip link set bridge0 up")
        hosts, spaces = [], []
        for i in range(count):
            space, folder = _Namespace(stack), root / str(i)
            host = Host(
                index=i,
                hostname=hostnames[i] if hostnames else f"host{i}",
                ipv4=f"10.77.0.{i + 1}" if v4 else None,
                ipv6=f"fd77::{i + 1}" if v6 else None,
                prefix=[
                    *space.enter,
                    "unshare",
                    "--mount",
                    "sh",
                    "-c",
                    _MOUNT_AND_RUN,
                    f"{folder}",
                ],
            )
            hosts.append(host)
            spaces.append(space)
            space.run(f"printf %s {host.hostname} > /proc/sys/kernel/hostname", "ip link set lo up")
            if decoy:
                space.run(
                    f"ip link add {DECOY_INTERFACE} type veth peer name decoy1",
                    "ip link set decoy1 up",
                    *_add_addresses(DECOY_INTERFACE, v4 and DECOY4, v6 and DECOY6),
                )
            switch.run(
                f"ip link add port{i} type veth peer name {INTERFACE} netns {space.pid}",
                f"ip link set port{i} master bridge0 up",
            )
            space.run(*_add_addresses(INTERFACE, host.ipv4, host.ipv6))

        everyone = "".join(f"{a} {h.hostname}\n" for h in hosts for a in (h.ipv4, h.ipv6) if a)
        for i, names in enumerate(etc_hosts or [None] * count):
            folder = root / str(i)
            (folder / "shm").mkdir(parents=True)
            (folder / "shm").chmod(0o1777)
            (folder / "hosts").write_text(
                _LOCALHOST + (everyone if names is None else names) + "\n"
            )
            (folder / "resolv.conf").touch()

        net = Network(stack, switch, spaces, hosts)
        if rate:
            net.shape(rate)
        yield net
