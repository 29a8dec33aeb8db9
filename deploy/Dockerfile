# From the repository's root: docker build -f deploy/Dockerfile -t weighbridge .
# This image has not been built or run.
FROM python:3.11-slim

# Only the estimator's workers use torch, and on the meta device, so a CPU build will do. It is gigabytes
# smaller: pass the index that has it as --build-arg TORCH_INDEX=URL.
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY pyproject.toml hatch_build.py README.md /src/
COPY clients /src/clients
COPY daemon /src/daemon
COPY tensorcast /src/tensorcast
# The compiler is for the simulator, which is several times slower without.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && pip install --no-cache-dir /src && rm -r /src /var/lib/apt/lists && apt-get purge --yes --auto-remove gcc libc6-dev \
    && useradd --uid 10001 --home-dir /var/lib/weighbridge --create-home weighbridge

USER 10001
ENV HOME=/var/lib/weighbridge WEIGHBRIDGE_STATE_DIR=/var/lib/weighbridge/state
VOLUME /var/lib/weighbridge
EXPOSE 7420 7421
# It refuses to start until it is also given TLS and callers, or --insecure.
ENTRYPOINT ["weighbridge", "serve", "--listen", "0.0.0.0:7420"]
