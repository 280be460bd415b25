"""The walks that set Django up, which a process can do only once: `python -m tests.docs.django_walks PAGE`."""

import json
import sys
from types import SimpleNamespace as Stub

import django as framework
import flask
import pytest
from celery import shared_task
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models, transaction
from django.http import Http404
from django.test import RequestFactory, TestCase
from django.urls import resolve

from tests.docs.samples import Page, walk_name

urlpatterns = []


def django(page):
    page.run("INSTALLED_APPS")
    settings.configure(
        INSTALLED_APPS=[name for name in page.INSTALLED_APPS if name is not ...],
        CELERY_CKPT_STORE_URL=page.CELERY_CKPT_STORE_URL,
        CELERY_CKPT_DATABASES=page.CELERY_CKPT_DATABASES,
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
    )
    framework.setup()
    call_command("migrate", verbosity=0)
    order, journal = _model("Order", customer=models.IntegerField()), _model("Journal", order_id=models.IntegerField())
    page.run("Celery(")
    assert page.app.conf.ckpt_store_url == page.CELERY_CKPT_STORE_URL
    page.run("def post", shared_task=shared_task, Journal=journal)
    page.task("pay", lambda number: f"paid {number}")
    page.run("def place_order", Order=order)

    def view(function, customer, *arguments):
        request = RequestFactory().post("/")
        request.user = Stub(pk=customer)
        return json.loads(function(request, *arguments).content)

    assert [view(page.place_order, customer) for customer in (1, 2)] == [{"id": 1}, {"id": 2}]
    assert view(page.order_progress, 2, 2) == {"state": "SUCCESS", "done": 2, "total": 2}
    assert view(page.my_orders, 2) == {"order:2": "SUCCESS"}
    with pytest.raises(Http404):
        view(page.order_progress, 1, 2)
    with transaction.atomic():  # as in a TestCase
        with TestCase.captureOnCommitCallbacks(execute=True):
            view(page.place_order, 3)
        assert view(page.my_orders, 3) == {"order:3": "SUCCESS"}
    page.run("on_commit")
    assert (page["run"].get(), journal.objects.count()) == ("paid 4", 4)


def dashboard(page):
    host, site = {"Host": "ops.example.com"}, flask.Flask(__name__)
    page.run("create_app", celery_app=page.app, flask_app=site, user_of=lambda request: "ops")
    assert site.test_client().get("/ckpt/", headers=host).status_code == 200

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=list(host.values()))
    framework.setup()
    page.run("dashboard_urls")
    urlpatterns.extend(page.urlpatterns)
    for is_staff, status in ((True, 200), (False, 403)):
        request = RequestFactory().get("/ckpt/", headers=host)
        request.user = Stub(is_staff=is_staff, get_username=lambda: "ops")
        view = resolve(request.path)
        assert view.func(request, **view.kwargs).status_code == status


def _model(name, **fields):
    meta = type("Meta", (), {"app_label": "shop"})
    model = type(name, (models.Model,), {"__module__": __name__, "Meta": meta, **fields})
    with connection.schema_editor() as editor:
        editor.create_model(model)
    return model


if __name__ == "__main__":
    walked = Page(sys.argv[1])
    globals()[walk_name(sys.argv[1])](walked)
    walked.assert_all_ran()
