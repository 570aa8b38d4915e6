# weft, JAX and the examples, for a user with no privileges. See docs/containers.md.

# Any Debian or Ubuntu image with Python 3.11 or newer, its headers and venv.
ARG BASE=python:3.13-slim
# A folder of wheels in the build context. With it, the build uses neither apt nor a package index.
ARG WHEELHOUSE=

FROM ${BASE} AS build
ARG WHEELHOUSE
RUN [ -n "$WHEELHOUSE" ] || \
    (apt-get update && apt-get install -y --no-install-recommends g++ libibverbs-dev libssl-dev)
RUN python3 -m venv /opt/weft
ENV PATH=/opt/weft/bin:$PATH PIP_NO_CACHE_DIR=1 \
    PIP_NO_INDEX=${WHEELHOUSE:+1} PIP_FIND_LINKS=${WHEELHOUSE:+/src/$WHEELHOUSE}
WORKDIR /src
COPY . .
# What pip installs: these sources, and then anything else, such as a vendor's plugin.
ARG WEFT=.
# The run checks the build, and leaves bytecode for the modules that a job imports.
RUN pip install --no-compile $WEFT && weft-run -n 2 examples/hello.py
ARG EXTRA=
RUN [ -z "$EXTRA" ] || pip install --no-compile $EXTRA

FROM ${BASE}
ARG WHEELHOUSE
RUN [ -n "$WHEELHOUSE" ] || \
    (apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers && \
     rm -rf /var/lib/apt/lists/*)
RUN useradd --create-home --uid 10001 weft
COPY --from=build /opt/weft /opt/weft
ENV PATH=/opt/weft/bin:$PATH
WORKDIR /home/weft
COPY --chown=weft examples examples
USER 10001
CMD ["weft-run", "-n", "2", "examples/hello.py"]
