import json
import os

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["testserver"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"

# The ledger has a table in the public schema too, so that a write with no tenant leaves a row to find.
TENANT_APPS = ["tests.addons.project.ledger"]
SHARED_APPS = [
    "django_tenants",
    "django.contrib.contenttypes",
    "tests.addons.project.customers",
    "celery_ckpt.django",
    *TENANT_APPS,
]
INSTALLED_APPS = [*SHARED_APPS, "django_structlog"]
TENANT_MODEL = "customers.Tenant"
TENANT_DOMAIN_MODEL = "customers.Domain"
DATABASES = {"default": json.loads(os.environ["TEST_DATABASE"]) | {"ENGINE": "django_tenants.postgresql_backend"}}
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]

DJANGO_STRUCTLOG_CELERY_ENABLED = True

globals().update({f"CELERY_{name.upper()}": value for name, value in json.loads(os.environ["TEST_CONF"]).items()})
