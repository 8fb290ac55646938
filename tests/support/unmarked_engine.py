"""The emulator, except that tailtuner takes it for a real server."""

import benchmarks.server_info

benchmarks.server_info.EMULATOR_OWNER = "vllm"

from emulator.main import main  # noqa: E402

main()
