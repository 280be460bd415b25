import json
import os

_conf = json.loads(os.environ["TEST_CONF"])

SECRET_KEY = "tests"
USE_TZ = True
INSTALLED_APPS = ["django_celery_beat", "django_celery_results"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{os.environ['TEST_FOLDER']}/django.db"}}
CELERY = _conf | {"result_backend": "django-db", "beat_max_loop_interval": 0.2}
