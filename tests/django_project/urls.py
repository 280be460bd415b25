from django.urls import include, path

from celery_ckpt.django import dashboard_urls
from tests.django_project.app import app

dashboard = dashboard_urls(
    app, authorize=lambda request: request.COOKIES.get("user"), actions=True, allowed_hosts=["testserver"]
)
urlpatterns = [path("ops/ckpt/", include(dashboard))]
