# Makes host0 and host1 talk over this machine's RDMA adapter:
#
#   docker compose -f compose.yaml -f compose.rdma.yaml up
#
# This file has not been run on a machine with an adapter.

x-rdma: &rdma
  # RoCE addresses belong to the machine's own interfaces, which a bridge network hides.
  network_mode: host
  extra_hosts: ["host0:127.0.0.1", "host1:127.0.0.1"]
  devices: [/dev/infiniband]
  ulimits:
    memlock: -1
  environment:
    - WEFT_TRANSPORT=rdma
    - WEFT_RDMA_DEVICE
    - WEFT_RDMA_PKEY
    - WEFT_RDMA_SERVICE_LEVEL
    - WEFT_RDMA_TRAFFIC_CLASS

services:
  host0: *rdma
  host1: *rdma
