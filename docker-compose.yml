# tailtuner for a team. It needs three secrets in .env: see docs/run-for-a-team.md.
name: tailtuner

x-health: &health
  interval: 60s
  timeout: 30s
  start_period: 5m # An upgrade migrates the database first.
  start_interval: 5s

x-tailtuner: &tailtuner
  build: .
  init: true # A worker's launched servers leave orphans to reap.
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file:
    - path: .env
      required: false
  environment:
    TAILTUNER_SECRET_KEY: ${TAILTUNER_SECRET_KEY:?put it in .env, as docs/run-for-a-team.md shows}
    DATABASE_URL: postgresql://tailtuner:${POSTGRES_PASSWORD:?put it in .env, as docs/run-for-a-team.md shows}@postgres:5432/tailtuner
    REDIS_URL: redis://:${REDIS_PASSWORD:?put it in .env, as docs/run-for-a-team.md shows}@redis:6379/0
    TAILTUNER_LOG_TO_STDERR: "1"
    # Hides those in .env, which a launched server would inherit.
    POSTGRES_PASSWORD: ""
    REDIS_PASSWORD: ""
  volumes:
    - home:/var/lib/tailtuner
    # One for each container, since another could not reach the servers and SSH tunnels that are noted here.
    - /var/lib/tailtuner/servers
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

x-gpu: &gpu
  profiles: [gpu]
  restart: unless-stopped
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  web:
    <<: *tailtuner
    command: [tailtuner, web, --host, 0.0.0.0, --port, "8000"]
    ports:
      - ${WEB_ADDRESS:-127.0.0.1:8000}:8000
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:8000/healthz")

  worker:
    <<: *tailtuner
    command: [tailtuner, worker]
    stop_grace_period: 60s # To hand its studies on.
    healthcheck:
      <<: *health
      test: [CMD, tailtuner, worker, --check]

  beat:
    <<: *tailtuner
    command: [tailtuner, beat]
    healthcheck:
      <<: *health
      test: [CMD, tailtuner, beat, --check]

  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [postgres, -c, max_connections=300] # Every running job has connections of its own.
    shm_size: 256m
    environment:
      POSTGRES_DB: tailtuner
      POSTGRES_USER: tailtuner
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put it in .env, as docs/run-for-a-team.md shows}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      # Over TCP, because the image's first start runs a passing server on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, tailtuner]

  redis:
    image: redis:7
    restart: unless-stopped
    # It stores nothing: the database holds the jobs, and beat queues them again.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?put it in .env, as docs/run-for-a-team.md shows}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?put it in .env, as docs/run-for-a-team.md shows}
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli -h 127.0.0.1 -p 6379 ping | grep -q PONG]

  vllm:
    <<: *gpu
    image: vllm/vllm-openai:${VLLM_TAG:-v0.32.0}
    entrypoint: [vllm, serve]
    command: ["${VLLM_MODEL:-Qwen/Qwen3-0.6B}", --port, "8000"]
    shm_size: 8g
    environment:
      - HF_TOKEN
    volumes:
      - models:/root/.cache/huggingface
    healthcheck:
      <<: *health
      start_period: 30m # The first start downloads the model.
      test:
        - CMD
        - python3
        - -c
        - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:8000/health")

  dcgm-exporter:
    <<: *gpu
    image: nvidia/dcgm-exporter:${DCGM_EXPORTER_TAG:-4.4.0-4.5.0-ubuntu22.04}
    command: [-c, "1000"] # Every second. Its default of 30 s is too coarse for a benchmark.
    cap_add: [SYS_ADMIN]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9400"] # The image has no HTTP client.

volumes:
  home:
  models:
  postgres:
