"""Celery's settings, from the environment.

EXAMPLE_FOLDER alone needs no server. EXAMPLE_DATABASE_URL, with Celery's own CELERY_BROKER_URL and
CELERY_RESULT_BACKEND, uses real ones. EXAMPLE_STORE_URL then puts the store elsewhere. With a database and a folder
but no broker, messages go through the folder.
"""

import os
from pathlib import Path

_folder = Path(os.environ.get("EXAMPLE_FOLDER", ".")).resolve()
if "EXAMPLE_DATABASE_URL" in os.environ:
    books_url = os.environ["EXAMPLE_DATABASE_URL"]
    ckpt_store_url = os.environ.get("EXAMPLE_STORE_URL", books_url)
else:
    ckpt_store_url = f"sqlite:///{_folder / 'ckpt.db'}"
    books_url = f"sqlite:///{_folder / 'books.db'}"
if "EXAMPLE_DATABASE_URL" not in os.environ or (
    "EXAMPLE_FOLDER" in os.environ and "CELERY_BROKER_URL" not in os.environ
):
    (_folder / "queue").mkdir(exist_ok=True)
    broker_url = "filesystem://"
    broker_transport = "example_project.transport:Transport"
    broker_transport_options = {"data_folder_in": str(_folder / "queue"), "polling_interval": 0.05}
    worker_enable_remote_control = False

# Far below the defaults, so that a recovery is over while you watch.
ckpt_lease = 3
ckpt_sweep_interval = 0.25
ckpt_resend_after = 3
