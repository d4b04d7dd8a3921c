"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all, each in a process of its own."""

import subprocess
import sys

NAMES = ("speed", "paths", "stores", "frameworks", "soak", "kills", "fleet")

names = sys.argv[1:] or NAMES
if unknown := [name for name in names if name not in NAMES]:
    sys.exit(f"There is no benchmark {unknown[0]!r}. There are: {', '.join(NAMES)}.")
failed = False
for name in names:
    print(f"## {name}\n", flush=True)
    failed |= bool(subprocess.call([sys.executable, "-c", f"from benchmarks.{name} import main; main()"]))
sys.exit(failed)
