"""The Celery app: `celery -A example_project.app worker`."""

from celery import Celery

app = Celery(
    "example_project", include=["example_project.stock", "example_project.tasks", "example_project.settlement"]
)
app.config_from_object("example_project.config")
