# From the repository's root:
#   docker build -f deploy/Dockerfile -t shardline:cuda .
#   docker build -f deploy/Dockerfile -t shardline:cpu --build-arg TORCH=cpu .
# torch's CUDA builds bring their own CUDA libraries, so one base serves both.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY cli cli
COPY router router
COPY cluster cluster
COPY workers workers
COPY kernels kernels
COPY core core
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM ${BASE}
# Triton builds its launcher with gcc, and tensorizer decrypts with libsodium. Ray's launcher needs rsync, KubeRay wget.
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev libsodium23 rsync tini wget \
 && rm -rf /var/lib/apt/lists/*

# One of PyTorch's builds: cpu, or cu and a CUDA version that the hosts' driver supports.
ARG TORCH=cu130
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir -c /tmp/constraints.txt --index-url "https://download.pytorch.org/whl/${TORCH}" torch
# Not in a virtual environment, which the login shells of KubeRay and the launcher would drop from PATH.
# ray[default] has the agent that Kubernetes probes, and the launcher's autoscaler calls AWS through boto3.
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir -c /tmp/constraints.txt "$(ls /wheels/*.whl)[grpc]" "ray[default]==2.61.*" boto3

# A volume takes its owner from the folder that it covers. The launcher mounts Ray's token in .ray.
RUN useradd --uid 1000 --create-home shardline \
 && install -d -o shardline -g shardline /home/shardline/.cache /home/shardline/.ray /home/shardline/state
USER 1000:1000
WORKDIR /home/shardline
# Models and compiled kernels both go in .cache, and stored responses in state.
# Some Kubernetes hosts mount the driver in /usr/local/nvidia.
ENV HOME=/home/shardline \
    XDG_STATE_HOME=/home/shardline/state \
    TRITON_HOME=/home/shardline/.cache \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    RAY_USAGE_STATS_ENABLED=0
# At Ray's default niceness of 15, any other busy process would stall the ranks.
ENV RAY_worker_niceness=0

EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["wget", "-q", "--no-proxy", "-O", "/dev/null", "http://127.0.0.1:8000/health"]
# The entry point runs any command, since the launcher starts the image with `bash`.
ENTRYPOINT ["tini", "--"]
CMD ["shardline", "serve", "--host", "0.0.0.0"]
