# Two images. The default has everything, for CPUs and NVIDIA GPUs: CUDA's libraries come as wheels, and the
# driver from the host. `--target cpu` has neither torch nor CUDA, and only serves and manages the registry.
ARG BASE=python:3.14-slim
FROM $BASE AS base

ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# New volumes take their owner from these folders. SeaweedFS's user is 1000 too, so it can read its keys.
RUN useradd --uid 1000 --create-home cnnreg \
    && install -d -o cnnreg -g cnnreg /cache /registry /secrets/database /secrets/s3 /secrets/service
COPY deploy/make-secrets.sh deploy/healthcheck.py deploy/requirements.py pyproject.toml constraints.txt /opt/cnnreg/
WORKDIR /home/cnnreg
ENV CNNREG_REGISTRY=/registry
EXPOSE 50051 8000
ENTRYPOINT ["cnnreg"]
CMD ["--help"]

# In both images the dependencies get a layer that a change to the source leaves alone.
FROM base AS cpu
RUN --mount=type=cache,target=/root/.cache/pip cd /opt/cnnreg \
    && python requirements.py --cpu postgres s3 >requirements.txt \
    && pip install -c constraints.txt -r requirements.txt
RUN --mount=target=/source pip install --no-cache-dir --no-deps /source
USER 1000:1000
ENV XDG_CACHE_HOME=/cache CNNREG_DEVICE=cpu

FROM base AS full
RUN --mount=type=cache,target=/root/.cache/pip cd /opt/cnnreg \
    && python requirements.py hub postgres s3 >requirements.txt \
    && pip install -c constraints.txt -r requirements.txt
RUN --mount=target=/source pip install --no-cache-dir --no-deps /source
USER 1000:1000
ENV XDG_CACHE_HOME=/cache CUPY_CACHE_DIR=/cache/cupy
# The hardware JPEG decoder is in the driver's video libraries.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
