import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "integration_tests"))

from support import PRELOADED_MODULES, PROCESSES

# These take many seconds to import, so the server that forks the ranks does it once.
ECOSYSTEM_MODULES = ["lightning", "transformers.trainer", "torch.distributed.checkpoint"]
PROCESSES.set_forkserver_preload([*ECOSYSTEM_MODULES, *PRELOADED_MODULES])
