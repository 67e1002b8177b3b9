# From the top of the repository: docker build -f deploy/Dockerfile -t streamlogit .
FROM python:3.15-slim AS base
# Kernels for a generic CPU, so that those compiled here are valid on every host.
ENV PATH=/opt/streamlogit/bin:$PATH \
    NUMBA_CACHE_DIR=/opt/streamlogit/kernels \
    NUMBA_CPU_NAME=generic

FROM base AS build
COPY pyproject.toml README.md /source/
COPY streamlogit /source/streamlogit
COPY deploy/compile_kernels.py /tmp/
RUN python -m venv --without-pip /opt/streamlogit \
    && pip --python /opt/streamlogit/bin/python install --no-cache-dir /source \
    && /opt/streamlogit/bin/python /tmp/compile_kernels.py \
    && chmod -R a+rX /opt/streamlogit

FROM base
COPY --from=build /opt/streamlogit /opt/streamlogit
RUN useradd --uid 10001 --user-group --no-create-home streamlogit \
    && install -d -o streamlogit -g streamlogit -m 700 /var/lib/streamlogit
ENV STREAMLOGIT_STATE__DIRECTORY=/var/lib/streamlogit/state \
    STREAMLOGIT_METRICS__LISTEN=0.0.0.0:9464
USER 10001:10001
WORKDIR /var/lib/streamlogit
VOLUME /var/lib/streamlogit
# Metrics, and the HTTP API if the config's server.listen is 0.0.0.0:8080.
EXPOSE 9464 8080
ENTRYPOINT ["streamlogit"]
CMD ["run", "-c", "/etc/streamlogit/config.toml"]
