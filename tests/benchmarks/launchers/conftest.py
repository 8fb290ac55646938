import pytest

from benchmarks.launchers.kubernetes import launcher


@pytest.fixture(autouse=True)
def _poll_kubernetes_often(monkeypatch):
    """A real cluster is spared this, and the tests' own need not be."""
    monkeypatch.setattr(launcher, "_POLL_S", 0.1)
    monkeypatch.setattr(launcher, "_WATCH_S", 0.2)
