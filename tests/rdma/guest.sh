# Makes the guest's Soft-RoCE adapters, and then starts each job that is named on the console.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run TMPDIR=/dev/shm

# The kernel asks for modules too: rxe needs crc32.
printf '#!/bin/sh\nexec %s -d /run/kernel "$@"\n' "$(command -v modprobe)" >/run/modprobe
chmod +x /run/modprobe
echo /run/modprobe >/proc/sys/kernel/modprobe
/run/modprobe -a rdma_rxe dummy

ip link set lo up
for i in 0 1 2 3; do
  ip link add "net$i" mtu 4200 type dummy
  rdma link add "rxe$i" type rxe netdev "net$i"
done
# rxe0 stays down, and rxe1 has no address.
for i in 1 2 3; do ip link set "net$i" up; done
# rxe2 is the one to use. Its GID table has a hole and another address before the right one.
for network in 75 76 77; do ip address add "10.$network.0.1/24" dev net2; done
ip address delete 10.75.0.1/24 dev net2
# rxe3 looks fine, but can't reach rxe2.
ip address add 10.78.0.1/24 dev net3

set +e
cd /run/jobs || exit
touch ready
while read -r job; do
  {
    sh "$job.sh" >"/run/$job.out" 2>&1
    echo $? >"$job.status"
    cp "/run/$job.out" .
    touch "$job.done"
  } </dev/null &
done
