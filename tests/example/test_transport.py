"""The example's broker, which is a folder."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty

from kombu import Connection

from tests.support.waiting import until


def test_workers_that_share_the_folder_get_each_message_whole_and_once(tmp_path, monkeypatch):
    folder, taken = tmp_path / "queue", []
    folder.mkdir()
    # It may be on another disk, where a move is a copy, so nothing may pass through it.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no such folder"))

    def connect():
        options = {"data_folder_in": str(folder), "data_folder_out": str(folder)}
        return Connection(transport="example_project.transport:Transport", transport_options=options)

    def send():
        with connect() as connection:
            for number in range(300):
                connection.Producer().publish([number, "x" * 10_000], routing_key="work")

    def take():
        def drained():
            over = sender.done()
            with suppress(Empty):
                while True:
                    taken.append(queue.get_nowait().payload[0])
            return over

        with connect() as connection:
            queue = connection.SimpleQueue("work", no_ack=True)
            until(drained, interval=0)

    with ThreadPoolExecutor(4) as pool:
        sender = pool.submit(send)
        for job in [sender, *(pool.submit(take) for _ in range(3))]:
            job.result()
    assert sorted(taken) == list(range(300))
