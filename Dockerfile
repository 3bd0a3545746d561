# BASE_IMAGE must be a glibc image with Python 3.15 or later and its venv module.
ARG BASE_IMAGE=python:3.15-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ONLY_BINARY=:all:
WORKDIR /source
COPY requirements/image.txt requirements/dev.txt requirements/
# pip and the build backend use a separate environment, which the final image omits.
RUN python3 -m venv /opt/build \
 && /opt/build/bin/pip install --constraint requirements/dev.txt hatchling \
 && python3 -m venv --without-pip /opt/amqp-gate \
 && /opt/build/bin/pip --python /opt/amqp-gate/bin/python install --no-deps --requirement requirements/image.txt
COPY pyproject.toml README.md ./
COPY proxy proxy
RUN /opt/build/bin/hatchling build --target wheel \
 && /opt/build/bin/pip --python /opt/amqp-gate/bin/python install --no-index dist/*.whl

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="amqp-gate" \
      org.opencontainers.image.description="Validates RabbitMQ messages against the schema of their type"
COPY --from=build /opt/amqp-gate /opt/amqp-gate
ENV PATH=/opt/amqp-gate/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    AMQP_GATE_HTTP_LISTEN=0.0.0.0:9673
WORKDIR /etc/amqp-gate
# The user is numeric, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 9673
# The exec form delivers the container runtime's signals directly to the gate.
ENTRYPOINT ["amqp-gate"]
CMD ["run", "-c", "/etc/amqp-gate/gate.yaml"]
