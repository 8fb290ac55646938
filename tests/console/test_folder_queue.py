from concurrent.futures import ThreadPoolExecutor
from queue import Empty

from kombu import Connection

from console.celery import app

COUNT = 600


def test_readers_get_each_message_whole_and_once_and_pass_over_an_empty_file(tmp_path):
    def channel():
        options = {"data_folder_in": str(tmp_path), "data_folder_out": str(tmp_path)}
        return Connection(transport=type(app.connection_for_write().transport), transport_options=options).channel()

    def read():
        reader, numbers = channel(), []
        while True:
            was_written = writing.done()
            try:
                numbers.append(reader._get("jobs")["number"])
            except Empty:
                if was_written:
                    return numbers

    (tmp_path / "0_cut.jobs.msg").touch()
    writer = channel()
    with ThreadPoolExecutor(3) as pool:
        writing = pool.submit(lambda: [writer._put("jobs", {"number": each}) for each in range(COUNT)])
        first, second = pool.submit(read), pool.submit(read)
        assert sorted(first.result() + second.result()) == list(range(COUNT))
