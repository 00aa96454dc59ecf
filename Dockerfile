# The overlay server. See docs/serving.md.
ARG PYTHON_VERSION=3.15
FROM python:${PYTHON_VERSION}-slim AS build
# For a smaller image without CUDA, set this to PyTorch's index of CPU builds.
ARG PIP_EXTRA_INDEX_URL
WORKDIR /source
COPY . .
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt ".[server]"

FROM python:${PYTHON_VERSION}-slim
COPY --from=build /opt/venv /opt/venv
RUN useradd --create-home --uid 1000 overlay && install -d -o overlay -g overlay /models
USER 1000
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/models PYTHONUNBUFFERED=1
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/ready', trust_env=False).raise_for_status()"]
# On this address the server starts only with OVERLAY_GUARD_API_KEY set.
ENTRYPOINT ["overlay-guard", "serve", "--host", "0.0.0.0"]
