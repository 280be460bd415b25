from django.apps import AppConfig


class CheckpointConfig(AppConfig):  # type: ignore[misc]
    name = "celery_ckpt.django"
    label = "celery_ckpt"
    verbose_name = "Celery checkpoints"
