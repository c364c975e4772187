# docker compose up --scale worker=4    a broker, workers and a small model
# docker compose run --rm job           a job on them; its traces go to the volume "runs"
#
# No port is published: the model server has no authentication.
name: rollpool

x-service: &service
  build: .
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8080/healthz"]
  interval: 10s
  timeout: 10s
  start_period: 60s

x-model: &model ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}

services:
  # Two volumes, so that code on a worker cannot read the key that submits work.
  keys:
    <<: *service
    command:
      - sh
      - -ec
      - |
        [ -e key/pool.key ] || { rm -f worker-key/worker.key; rollpool keygen key/pool.key; }
        [ -e worker-key/worker.key ] || rollpool keygen worker-key/worker.key --worker-of key/pool.key
    volumes: ["key:/srv/rollpool/key", "worker-key:/srv/rollpool/worker-key"]
    healthcheck: { disable: true }

  broker:
    <<: *service
    command: rollpool broker --bind tcp://0.0.0.0:7420 --state state --http 8080
    environment: { ROLLPOOL_KEY: /srv/rollpool/key/pool.key }
    volumes: ["key:/srv/rollpool/key:ro", "state:/srv/rollpool/state"]
    depends_on:
      keys: { condition: service_completed_successfully }
    healthcheck: *health
    restart: unless-stopped

  worker:
    <<: *service
    command: rollpool worker --broker tcp://broker:7420 --workers 1 --grace 30 --http 8080
    environment: { ROLLPOOL_KEY: /srv/rollpool/worker-key/worker.key }
    volumes: ["worker-key:/srv/rollpool/worker-key:ro"]
    depends_on:
      broker: { condition: service_healthy }
    healthcheck: *health
    restart: unless-stopped
    stop_grace_period: 45s # --grace, and 8 s for teardowns.

  model:
    <<: *service
    build:
      context: .
      args: { EXTRAS: local }
    command: [python, -m, rollpool.local, *model, --host, 0.0.0.0, --port, "8000"]
    environment: { HF_HOME: /srv/rollpool/models }
    volumes: ["models:/srv/rollpool/models"]
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8000/health"]
      start_period: 20m # The first start downloads the model.
    restart: unless-stopped

  job:
    <<: *service
    profiles: [job]
    command:
      [rollpool, run, arithmetic, -n, "${TASKS:-16}", --broker, "tcp://broker:7420",
       --model, *model, --base-url, "http://model:8000/v1",
       --sampling, temperature=0, --max-tokens, "${MAX_TOKENS:-160}"]
    environment: { ROLLPOOL_KEY: /srv/rollpool/key/pool.key }
    volumes: ["key:/srv/rollpool/key:ro", "runs:/srv/rollpool/runs"]
    depends_on:
      worker: { condition: service_healthy }
      model: { condition: service_healthy }
    healthcheck: { disable: true }

volumes:
  key:
  worker-key:
  state:
  runs:
  models:
