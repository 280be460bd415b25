import json
import os

import pymysql

pymysql.install_as_MySQLdb()

SECRET_KEY = "for tests"
INSTALLED_APPS = ["celery_ckpt.django", "tests.django_project.shop"]
ROOT_URLCONF = "tests.django_project.urls"
ALLOWED_HOSTS = ["testserver"]
MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
DATABASES = {"default": json.loads(os.environ["TEST_DATABASE"])}
DATABASES["manual"] = DATABASES["default"] | {"AUTOCOMMIT": False}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
globals().update({f"CELERY_{name.upper()}": value for name, value in json.loads(os.environ["TEST_CONF"]).items()})
