# From the repository's root: docker build -f deploy/Dockerfile -t tokenloom .
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/tokenloom && /opt/tokenloom/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/tokenloom /opt/tokenloom
RUN useradd --create-home tokenloom && install -d -o tokenloom /models
USER tokenloom
ENV PATH=/opt/tokenloom/bin:$PATH HF_HOME=/models TOKENLOOM_WEIGHT_CACHE_DIR=/models TOKENLOOM_HOST=0.0.0.0
# `docker stop` kills after 10 seconds. With a longer --stop-timeout, raise this too.
ENV TOKENLOOM_DRAIN_SECONDS=8
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import os, urllib.request as r; p = os.environ.get('TOKENLOOM_PORT', ''); r.urlopen(f'http://127.0.0.1:{p if p.isdecimal() else 8000}/health', timeout=5)"]
ENTRYPOINT ["tokenloom", "serve"]
