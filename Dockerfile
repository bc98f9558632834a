# docker build --target cpu --tag omni-orchestrate .
# docker build --target cuda --tag omni-orchestrate:cuda .
# Both install the `piper` extra, which is GPL-3.0.
FROM python:3.11-slim-bookworm AS base
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 HF_HOME=/models
RUN pip install --no-cache-dir "uv>=0.9,<1" \
    && useradd --uid 10001 --create-home omni \
    && install -d -o omni /models /work
WORKDIR /source
COPY . .
EXPOSE 8000
ENTRYPOINT ["omni-orchestrate"]
CMD ["--help"]

# torch's wheels bring the CUDA libraries, and Triton needs a C compiler.
FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN uv pip install ".[piper,vllm]" "vllm==0.32.*" "ray[default]"
USER 10001
WORKDIR /work

FROM base AS cpu
ENV UV_TORCH_BACKEND=cpu
RUN uv pip install --constraint constraints.txt ".[piper]" "ray[default]"
USER 10001
WORKDIR /work
