# One image for all four services. BASE needs Python 3.11 or later with venv, glibc for NVML, and libstdc++ for gRPC.
ARG BASE=docker.io/library/python:3.13-slim-bookworm

FROM ${BASE} AS wheel
RUN python3 -m venv /build
COPY . /source
WORKDIR /source
RUN /build/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /dist .

FROM ${BASE} AS cap
RUN python3 -m venv /build && /build/bin/pip install --no-cache-dir --no-compile ziglang==0.17.1
COPY device_plugin/cap /source
RUN sh /source/build.sh /build/bin/python /libgpulease.so

FROM ${BASE}
# The dependencies are pinned, and get a layer of their own, which a change to the source leaves in the cache.
COPY requirements.txt /opt/gpulease/
RUN python3 -m venv /opt/gpulease \
    && /opt/gpulease/bin/pip install --no-cache-dir --no-deps --requirement /opt/gpulease/requirements.txt \
    && /opt/gpulease/bin/python -c 'import grpc'
COPY --from=wheel /dist/*.whl /tmp/
RUN /opt/gpulease/bin/pip install --no-cache-dir --no-deps /tmp/*.whl && rm /tmp/*.whl && /opt/gpulease/bin/pip check

COPY --from=cap /libgpulease.so /opt/gpulease/

ENV PATH=/opt/gpulease/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
# kopf asks for the user's name, and /etc/passwd knows neither the id below nor those that OpenShift assigns.
ENV USER=gpulease
# numpy would start a thread for each of the host's cores, and gpulease does no linear algebra.
ENV OPENBLAS_NUM_THREADS=1
# The chart overrides this for the device plugin alone, because the kubelet's sockets belong to root.
USER 65532:65532
ENTRYPOINT ["gpulease"]
CMD ["--help"]
