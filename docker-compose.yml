# The example on real servers: docker compose run --build --rm reconcile
# No port is published, so the passwords below guard nothing.
name: celery-ckpt-example

x-app: &app
  build: .
  environment:
    EXAMPLE_DATABASE_URL: postgresql+psycopg://example:example@postgres/example
    EXAMPLE_BANK_URL: http://bank:8642
    CELERY_BROKER_URL: amqp://example:example@rabbitmq//
    CELERY_RESULT_BACKEND: redis://redis/0

x-check: &check
  interval: 5s
  timeout: 15s
  retries: 20

x-worker: &worker
  <<: *app
  command: celery -A example_project.app worker --concurrency=2 --loglevel=INFO
  restart: unless-stopped
  depends_on:
    postgres: {condition: service_healthy}
    rabbitmq: {condition: service_healthy}
    redis: {condition: service_healthy}
    bank: {condition: service_started}
  healthcheck:
    <<: *check
    test: celery -A example_project.app inspect ping --timeout 5 --destination "celery@$$(hostname)"

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: example
      POSTGRES_PASSWORD: example
    healthcheck:
      <<: *check
      test: pg_isready --host 127.0.0.1 --username example

  rabbitmq:
    image: rabbitmq:3.13
    environment:
      RABBITMQ_DEFAULT_USER: example
      RABBITMQ_DEFAULT_PASS: example
    healthcheck:
      <<: *check
      # As root it would create an Erlang cookie that the server cannot read.
      test: gosu rabbitmq rabbitmq-diagnostics -q check_port_connectivity

  redis:
    image: redis:7
    healthcheck:
      <<: *check
      test: redis-cli ping

  bank:
    <<: *app
    command: python -m example_project.bank_server 0.0.0.0

  worker-1: *worker
  worker-2: *worker

  reconcile:
    <<: *app
    command: python -m example_project --running-workers
    depends_on:
      worker-1: {condition: service_healthy}
      worker-2: {condition: service_healthy}
