# Two containers with one device each, as one JAX job. See docs/containers.md.
#
#   docker compose up
#   WEFT_COORDINATOR=coordinator:7171 docker compose --profile coordinator up
#   docker compose --profile toy up toy0 toy1
#   docker compose -f compose.yaml -f compose.rdma.yaml up

x-host: &host
  build: .
  environment: [WEFT_COORDINATOR, WEFT_LOG, WEFT_TOKEN]

x-toy: &toy
  profiles: [toy]
  build:
    context: .
    args:
      EXTRA: ./examples/custom_device
  environment: [WEFT_DRIVER=toy, WEFT_LOG, WEFT_TOKEN]

services:
  host0:
    <<: *host
    hostname: host0
    command: weft-run --hosts 2 --host-index 0 --rendezvous tcp://host0:29400 ${PROGRAM:-examples/hello.py}
  host1:
    <<: *host
    hostname: host1
    command: weft-run --hosts 2 --host-index 1 --rendezvous tcp://host0:29400 ${PROGRAM:-examples/hello.py}

  coordinator:
    profiles: [coordinator]
    build: .
    environment: [WEFT_TOKEN]
    command: weft-coordinator --host 0.0.0.0 --port 7171

  toy0:
    <<: *toy
    hostname: toy0
    command: weft-run --hosts 2 --host-index 0 --rendezvous tcp://toy0:29400 ${PROGRAM:-examples/hello.py}
  toy1:
    <<: *toy
    hostname: toy1
    command: weft-run --hosts 2 --host-index 1 --rendezvous tcp://toy0:29400 ${PROGRAM:-examples/hello.py}

networks:
  default:
    internal: true
