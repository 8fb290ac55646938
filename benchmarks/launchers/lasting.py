"""A server process that outlives us. Any later process finds it again through its folder."""

import subprocess
from collections.abc import Mapping, Sequence

from benchmarks.errors import ServerFailed, Stopped
from benchmarks.launchers.kept import Kept
from benchmarks.leash import current_leash
from benchmarks.processes import python_module


class Lasting(Kept):
    def start(self, argv: Sequence[str], *, env: Mapping[str, str], fingerprint: str) -> None:
        _require_lease()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        keeper = subprocess.run(
            [*python_module("benchmarks.launchers.keeper"), str(self.folder), fingerprint, *argv],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=env,
            start_new_session=True,
        )
        if keeper.returncode:
            raise ServerFailed(f"The server could not be started. {keeper.stderr.decode(errors='replace')[-500:]}")

    def end(self) -> None:
        try:
            self.end_group(_require_lease)
        except TimeoutError as error:
            raise ServerFailed(str(error)) from None


def _require_lease() -> None:
    if current_leash().has_run_out:  # The server may be a successor's by now.
        raise Stopped
