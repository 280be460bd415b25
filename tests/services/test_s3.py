"""Blobs on S3."""

import json
import uuid
from contextlib import contextmanager

import fsspec
import pytest

from celery_ckpt import StoreUnavailable, chain
from celery_ckpt.engine import outbox
from tests.support.site import result
from tests.support.waiting import until

LARGE = 1_100_000


class Bucket:
    def __init__(self, s3):
        self.s3, self.name = s3, uuid.uuid4().hex
        self.url = f"s3://{self.name}/ckpt"
        s3.create_bucket(Bucket=self.name)

    def blobs(self):
        return self.s3.list_objects_v2(Bucket=self.name)["KeyCount"]

    @contextmanager
    def denying_deletes(self):
        rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject"}
        rule["Resource"] = f"arn:aws:s3:::{self.name}/*"
        self.s3.put_bucket_policy(Bucket=self.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
        yield
        self.s3.delete_bucket_policy(Bucket=self.name)


@pytest.fixture
def bucket(aws):
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    return Bucket(aws.s3())


@pytest.mark.parametrize("pool", ["gevent", "prefork", "threads"])
def test_each_pool_writes_reads_and_prunes_them(make_site, bucket, pool):
    # Under prefork, each link has a child that was forked after the main process had used S3.
    site = make_site("postgres", ckpt_blob_url=bucket.url, ckpt_lease=30, worker_max_tasks_per_child=1)
    worker = site.worker(pool=pool, concurrency=1 if pool == "prefork" else 4)
    for _ in range(2):
        steps = chain(site.tasks.repeat.s("x", LARGE), site.tasks.repeat.s(0))
        runs = [steps.apply_async(retention=0) for _ in range(1 if pool == "prefork" else 3)]
        until(lambda runs=runs: not site.store.backend.records([run.id for run in runs]))
        assert bucket.blobs() == 0
    assert result(steps.delay()) == ""
    assert (bucket.blobs(), len(site.out.effects())) == (1, 2 * (2 * len(runs) + 1))
    worker.kill("SIGTERM")
    assert worker.container.wait() == 0


def test_a_run_whose_blob_cannot_be_deleted_is_not_pruned_until_it_can(lab, bucket, caplog):
    lab.app.conf.ckpt_blob_url = bucket.url
    lab.start(lab.task(lambda self: "x" * LARGE, name="make").s())
    with bucket.denying_deletes():
        report = lab.cli("prune", "--state", "SUCCESS", "--older-than", "0", "--yes", "--json")
    assert (report["pruned"], report["left"], bucket.blobs()) == ([], ["run"], 1)
    assert "half pruned, and a worker will try again" in caplog.text
    assert "PermissionError" in caplog.text
    lab.engine.store.backend.database.skew = 61
    assert (lab.cli("prune", "--json")["pruned"], bucket.blobs()) == (["run"], 0)


def test_the_blob_of_a_dropped_result_is_owed_until_it_is_deleted(lab, bucket, caplog):
    lab.app.conf.ckpt_blob_url = bucket.url
    make = lab.task(lambda self: "x" * LARGE, name="make", ckpt_keep_result=False)
    with bucket.denying_deletes():
        run = lab.start(make.s(), lab.task(lambda self, text: len(text), name="use").s())
        assert "a notice (blobs) was not given; a sweeper will try" in caplog.text
    run.rewind("make")
    assert (run.get(), bucket.blobs()) == (LARGE, 1)
    assert outbox.send_notices(lab.engine, "run", lab.engine.store.run_record("run").notices) == 1
    assert (bucket.blobs(), lab.engine.store.run_record("run").notices) == (0, ())


def test_a_mistyped_bucket_is_refused_and_never_created(make_site, bucket):
    site = make_site(ckpt_blob_url=f"s3://{bucket.name}x/ckpt")
    for command in (("worker", "-P", "solo"), ("ckpt", "check")):
        done = site.command(*command)
        assert (done.returncode != 0, f"'{bucket.name}x', which does not exist" in done.errors) == (True, True)
    with pytest.raises(StoreUnavailable, match="bucket does not exist"):
        site.engine.codec.blobs.write(str(uuid.uuid4()), b"")
    assert f"{bucket.name}x" not in str(bucket.s3.list_buckets())


def test_check_warns_of_an_fsspec_that_hangs_after_a_fork(lab, bucket, monkeypatch):
    lab.app.conf.ckpt_blob_url = bucket.url
    assert "fsspec" not in lab.cli("check")
    monkeypatch.delattr(fsspec.asyn, "reset_after_fork")
    assert "fsspec hangs" in lab.cli("check")
