# Two containers with one device each, as one JAX job. See docs/containers.md.
#
#   docker compose up
#   WEFT_COORDINATOR=coordinator:7171 docker compose --profile coordinator up
#   docker compose --profile toy up toy0 toy1
#   docker compose --profile recovery up recovery0 recovery1 recovery2
#   docker compose -f compose.yaml -f compose.rdma.yaml up

x-host: &host
  build: .
  environment: [WEFT_COORDINATOR, WEFT_LOG, WEFT_TLS, WEFT_TOKEN]

x-toy: &toy
  profiles: [toy]
  build:
    context: .
    args:
      EXTRA: ./examples/custom_device
  environment: [WEFT_DRIVER=toy, WEFT_LOG, WEFT_TLS, WEFT_TOKEN]

# Docker starts a container again if it fails, and the job takes it back.
x-recovery: &recovery
  profiles: [recovery]
  build: .
  restart: on-failure
  depends_on: [recovery-coordinator]
  environment: [WEFT_COORDINATOR=recovery-coordinator:7171, WEFT_LOG, WEFT_TLS, WEFT_TOKEN]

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
    environment: [WEFT_TLS, WEFT_TOKEN]
    command: weft-coordinator --host 0.0.0.0 --port 7171

  toy0:
    <<: *toy
    hostname: toy0
    command: weft-run --hosts 2 --host-index 0 --rendezvous tcp://toy0:29400 ${PROGRAM:-examples/hello.py}
  toy1:
    <<: *toy
    hostname: toy1
    command: weft-run --hosts 2 --host-index 1 --rendezvous tcp://toy0:29400 ${PROGRAM:-examples/hello.py}

  recovery-coordinator:
    profiles: [recovery]
    build: .
    restart: on-failure
    environment: [WEFT_TLS, WEFT_TOKEN]
    command: weft-coordinator --host 0.0.0.0 --port 7171 --state jobs.db
  recovery0:
    <<: *recovery
    hostname: recovery0
    command: weft-run --hosts 3 --host-index 0 --rendezvous tcp://recovery0:29400 ${PROGRAM:-examples/hello_recovery.py}
  recovery1:
    <<: *recovery
    hostname: recovery1
    command: weft-run --hosts 3 --host-index 1 --rendezvous tcp://recovery0:29400 ${PROGRAM:-examples/hello_recovery.py}
  recovery2:
    <<: *recovery
    hostname: recovery2
    command: weft-run --hosts 3 --host-index 2 --rendezvous tcp://recovery0:29400 ${PROGRAM:-examples/hello_recovery.py}

networks:
  default:
    internal: true
