"""A home on SQLite whose secret key is no longer the one that its database was used with."""

import pytest

NOTICE = "is not the one that this database is used with"


@pytest.mark.slow
@pytest.mark.parametrize("content", [None, "", " \n", "another key"])
def test_a_lost_empty_or_changed_key_is_noticed_until_it_is_put_back(tailtuner, content):
    key = (file := tailtuner.home / "secret-key").read_text()
    file.unlink()
    if content is not None:
        file.write_text(content)
    listed, served = tailtuner.run("target list"), tailtuner.run("worker", timeout_s=30)
    assert (listed.returncode, NOTICE in listed.stderr) == (0, True)
    assert (served.returncode, NOTICE in served.stderr) == (2, True)
    file.write_text(f"{key}\n")
    assert tailtuner.run("target list").stderr == ""


def test_a_new_key_can_be_adopted(tailtuner):
    (tailtuner.home / "secret-key").unlink()
    assert tailtuner.run("adopt-key").returncode == 0
    assert tailtuner.run("target list").stderr == ""


def test_a_key_that_cannot_be_read_is_not_replaced(tailtuner):
    (file := tailtuner.home / "secret-key").write_bytes(b"\xff")
    result = tailtuner.run("target list")
    assert (result.returncode, "Cannot read the secret key" in result.stderr, file.read_bytes()) == (2, True, b"\xff")
