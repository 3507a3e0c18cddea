# One image for CPUs and NVIDIA GPUs: CUDA's libraries come as wheels, and the driver from the host.
FROM python:3.14-slim

ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# The dependencies are gigabytes, so they get a layer that a change to the source leaves alone.
RUN --mount=type=cache,target=/root/.cache/pip \
    --mount=source=pyproject.toml,target=/source/pyproject.toml \
    --mount=source=constraints.txt,target=/source/constraints.txt \
    --mount=source=deploy/requirements.py,target=/source/requirements.py \
    cd /source && python requirements.py postgres s3 >/tmp/requirements.txt \
    && pip install -c constraints.txt -r /tmp/requirements.txt

RUN --mount=target=/source pip install --no-cache-dir --no-deps /source
COPY deploy/make-secrets.sh deploy/healthcheck.py /opt/cnnreg/

# New volumes take their owner from these folders. SeaweedFS's user is 1000 too, so it can read its keys.
RUN useradd --uid 1000 --create-home cnnreg \
    && install -d -o cnnreg -g cnnreg /cache /registry /secrets/database /secrets/s3 /secrets/service
USER 1000:1000
WORKDIR /home/cnnreg
ENV CNNREG_REGISTRY=/registry XDG_CACHE_HOME=/cache CUPY_CACHE_DIR=/cache/cupy
# The hardware JPEG decoder is in the driver's video libraries.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video

EXPOSE 50051
ENTRYPOINT ["cnnreg"]
CMD ["--help"]
