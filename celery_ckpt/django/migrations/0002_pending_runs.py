"""Creates the table of pending runs."""

from django.db import migrations, models


class Migration(migrations.Migration):  # type: ignore[misc]
    """The migration for `within`."""

    dependencies = (("celery_ckpt", "0001_initial"),)
    operations = (
        migrations.CreateModel(
            name="PendingRun",
            fields=[
                ("id", models.CharField(max_length=36, primary_key=True, serialize=False)),
                ("namespace", models.CharField(max_length=36)),
                ("run", models.CharField(max_length=36)),
                ("data", models.BinaryField()),
            ],
            options={
                "db_table": "ckpt_pending_runs",
                "default_permissions": (),
                "indexes": [models.Index(fields=["run"], name="ckpt_pending_runs_by_run")],
            },
        ),
    )
