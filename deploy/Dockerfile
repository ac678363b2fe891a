# The server as an image. Build it from the repository's root; docs/deploy.md says how to run it.
#   docker build -f deploy/Dockerfile -t forkscore .
#   docker build -f deploy/Dockerfile -t forkscore --build-arg DEVICE=cuda .
ARG BASE=python:3.11-slim
FROM ${BASE}
ARG DEVICE=cpu
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu

# PyPI's torch brings CUDA's libraries and Triton, which needs a C compiler at run time.
RUN case "${DEVICE}" in \
        cpu) compiler="" index="--index-url=${CPU_TORCH_INDEX}" ;; \
        cuda) compiler="gcc libc6-dev" index="" ;; \
        *) echo "DEVICE must be cpu or cuda" >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && apt-get install -y --no-install-recommends tini ${compiler} \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir ${index} torch \
    && useradd --uid 10001 --home-dir /cache forkscore \
    && install -d -o forkscore -g forkscore /cache /data
COPY pyproject.toml README.md /src/
COPY engine /src/engine
COPY kernels /src/kernels
RUN pip install --no-cache-dir /src

# A number, so that Kubernetes can check runAsNonRoot.
USER 10001
WORKDIR /data
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
EXPOSE 8090
# The start period covers a first download. Swarm restarts what is unhealthy, so this probes liveness.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8090); c.request('GET', '/health/live'); raise SystemExit(c.getresponse().status != 200)"]
# As process 1, Python would ignore SIGTERM until the server listens.
ENTRYPOINT ["tini", "--", "forkscore"]
CMD ["serve", "--host", "0.0.0.0"]
