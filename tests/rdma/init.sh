#!/bin/busybox sh
# The guest's first process. It mounts the host's files read-only, and goes on in guest.sh.
set -e
/bin/busybox --install -s /bin
while read -r module; do insmod "/modules/$module"; done </modules/order

share() { mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$2" "$1" "$3"; }
share root ro,cache=loose /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host/run
mkdir /host/run/jobs /host/run/kernel
share jobs cache=none /host/run/jobs
share kernel ro,cache=loose /host/run/kernel
cp /guest.sh /host/run/
exec switch_root /host /bin/sh /run/guest.sh
