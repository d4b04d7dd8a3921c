"""`python -m benchmarks NAME [ARGUMENT ...]` runs one benchmark. With no name, those that need no argument all run."""

import subprocess
import sys
from importlib import import_module

ALL = ("speed", "paths", "stores", "frameworks", "ledgers", "soak", "tangles", "kills", "fleet")
NAMES = (*ALL, "ratios", "tau", "llama")

if __name__ == "__main__":
    if len(sys.argv) == 1:
        codes = [subprocess.call([sys.executable, "-m", "benchmarks", name]) for name in ALL]
        sys.exit(any(codes))
    name = sys.argv.pop(1)
    if name not in NAMES:
        sys.exit(f"There is no benchmark {name!r}. There are: {', '.join(NAMES)}.")
    print(f"## {name}\n", flush=True)
    import_module(f"benchmarks.{name}").main()
