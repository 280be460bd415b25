"""Size, blobs, damage and keys."""

import os

import pytest
from celery import group

from celery_ckpt import InvalidAction, UnreadableValue
from celery_ckpt.payload import envelope
from celery_ckpt.payload.cipher import Cipher
from celery_ckpt.payload.codec import Codec
from tests.support.kinds import on_each_store

OLD, NEW = "o" * 32, "n" * 32


def two_links(lab, value, **options):
    ran, failures = [], [ValueError("secret error")]

    @lab.task(**options)
    def make(self):
        ran.append("make")
        return value

    @lab.task
    def use(self, given):
        if failures:
            raise failures.pop()
        return given == value

    return lab.start(make.s(), use.s()), ran


@pytest.mark.parametrize("cipher", [None, Cipher([OLD.encode()])])
@pytest.mark.parametrize("value", ["small", "large " * 1000])
def test_no_change_to_any_byte_goes_unnoticed(cipher, value):
    codec = Codec(["json"], 10_000, cipher)
    stored = codec.encode(value, "json", version=1)[0]
    assert (len(stored) < 400, codec.decode(stored)) == (True, value)
    for place in range(len(stored)):
        for damaged in (stored[:place], stored[:place] + bytes([stored[place] ^ 1]) + stored[place + 1 :]):
            with pytest.raises(UnreadableValue):
                codec.decode(damaged)


def test_a_forged_checksum_does_not_get_past_the_cipher():
    codec = Codec(["json"], 100, Cipher([OLD.encode()]))
    stored = codec.encode(1, "json", version=1)[0]
    with pytest.raises(UnreadableValue, match="altered"):
        codec.decode(envelope.pack(envelope.header_of(stored) | {"version": 2}, envelope.body_of(stored)))


@pytest.mark.parametrize("harm", ["damaged", "not at ckpt_blob_url"])
def test_a_harmed_blob_parks_and_is_not_taken_for_not_done(lab, tmp_path, harm):
    lab.app.conf.ckpt_blob_url = str(tmp_path / "blobs")
    run, ran = two_links(lab, os.urandom(1_000_000).hex())
    [blob] = (tmp_path / "blobs").glob("*/*")
    whole = blob.read_bytes()
    blob.write_bytes(whole[:-1]) if harm == "damaged" else blob.unlink()
    assert harm in lab.cli("check", code=1)
    run.resume()
    assert (run.state, harm in run.status().reason) == ("PARKED", True)
    blob.write_bytes(whole)
    run.resume()
    assert (run.get(), ran) == (True, ["make"])


def test_keys_rotate_and_a_missing_one_parks(lab):
    lab.app.conf.ckpt_encryption_keys = [OLD]
    run, ran = two_links(lab, "secret")
    assert run.history()[-1].why == "ValueError: secret error"
    lab.app.conf.ckpt_encryption_keys = [NEW]
    assert "not in ckpt_encryption_keys" in lab.cli("check", code=1)
    run.resume()
    assert run.state == "PARKED"
    lab.app.conf.ckpt_encryption_keys = [NEW, OLD]
    run.resume()
    lab.app.conf.ckpt_encryption_keys = NEW
    assert (run.get(), ran) == (True, ["make"])


def test_one_warning_for_a_task_with_large_results(lab, caplog):
    @lab.task
    def wordy(self):
        return "x" * 1_100_000

    lab.start(wordy.si(), wordy.si())
    assert caplog.text.count("wordy returns results over 1 MiB") == 1
    [stats] = lab.cli("stats", "--json")
    assert (stats["links"], 0 < stats["bytes_stored"] < 20_000, stats["costs_more_than_it_protects"]) == (2, True, True)


@on_each_store
def test_a_result_is_dropped_only_when_all_that_follow_it_have_committed(lab, tmp_path):
    lab.app.conf.ckpt_blob_url = str(tmp_path / "blobs")
    failures = [ValueError()]

    @lab.task(ckpt_keep_result=False)
    def make(self):
        return "x" * 1_100_000

    @lab.task(ckpt_keep_result=False)
    def use(self, given, fails=False):
        if fails and failures:
            raise failures.pop()
        return len(given)

    run = lab.start(make.s(), group(use.s(), use.s(fails=True)), group(use.s(), use.s()))
    assert len(list(tmp_path.glob("blobs/*/*"))) == 1
    run.resume()
    assert (run.get(), list(tmp_path.glob("blobs/*/*"))) == ([2, 2], [])
    assert sorted(lab.engine.store.values("run", "result", [link.name for link in run.status().links])) == [
        "use#3",
        "use#4",
    ]
    assert len(lab.link("make").result_digest) == 64
    with pytest.raises(InvalidAction, match="was dropped"):
        run.rewind("use#3")
    run.rewind("make")
    assert run.get() == [2, 2]
