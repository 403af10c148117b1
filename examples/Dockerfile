# Adds kvserve to an engine's image, so that the engine's settings are verified and a hung engine is restarted.
# Run these from the repository's root:
#
#   docker build -f examples/Dockerfile -t kvserve-vllm .
#   docker run --gpus all --shm-size 16g -p 127.0.0.1:8000:8000 -e HF_TOKEN \
#     -v kvserve-huggingface:/root/.cache/huggingface kvserve-vllm llama8b-fp8
#
# With no argument it serves the profile that is mounted at /etc/kvserve/profile.yaml.
# Any image with Python 3.11 or later will do: --build-arg ENGINE_IMAGE=lmsysorg/sglang:v0.5.23
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${ENGINE_IMAGE}

COPY pyproject.toml README.md /tmp/source/
COPY kvserve /tmp/source/kvserve
COPY profiles /tmp/source/profiles

# A separate virtual environment leaves the engine's pinned packages alone. kvserve finds the engine on PATH.
RUN python3 -m venv /opt/kvserve \
    && /opt/kvserve/bin/pip install --no-cache-dir /tmp/source \
    && ln -s /opt/kvserve/bin/kvserve /usr/local/bin/kvserve

EXPOSE 8000
# The start period must be long enough to download the model.
HEALTHCHECK --start-period=1h --interval=10s --timeout=30s CMD ["kvserve", "health"]
ENTRYPOINT ["kvserve", "up", "--set", "server.host=0.0.0.0"]
CMD ["/etc/kvserve/profile.yaml"]
