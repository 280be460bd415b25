"""Creates the table of atomic records."""

from django.db import migrations, models


class Migration(migrations.Migration):  # type: ignore[misc]
    """The first migration."""

    initial = True
    operations = (
        migrations.CreateModel(
            name="AtomicRecord",
            fields=[
                ("id", models.CharField(max_length=36, primary_key=True, serialize=False)),
                ("run", models.CharField(max_length=36)),
                ("digest", models.CharField(max_length=64)),
                ("result", models.BinaryField(null=True)),
            ],
            options={
                "db_table": "ckpt_atomic_records",
                "default_permissions": (),
                "indexes": [models.Index(fields=["run"], name="ckpt_atomic_records_by_run")],
            },
        ),
    )
