FROM python:3.12-slim
WORKDIR /source
COPY pyproject.toml README.md ./
COPY celery_ckpt celery_ckpt
COPY example_project example_project
RUN pip install --no-cache-dir '.[postgres,redis,example]' && useradd --create-home example
USER example
WORKDIR /home/example
