"""A worker: for each line of its input it asks one library for a refund, and prints what came back."""

import json
import logging
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median

from benchmarks.guards.service import service

WRITES = 300


def timed(order):
    began = time.perf_counter()
    refund(order, "first")
    return time.perf_counter() - began


def answer(url, order, chat):
    if order is None:
        return median(timed(str(order)) for order in range(WRITES))
    service.url = url
    try:
        assert refund(order, chat)["order_id"] == order
    except (Exception, KeyboardInterrupt) as error:
        return f"`{type(error).__name__}`"
    return "the refund"


logging.disable()
library, folder, lookup = sys.argv[1:]
refund = import_module(f"benchmarks.guards.{library}").guard(Path(folder), lookup == "1")
for line in sys.stdin:
    print(json.dumps(answer(*json.loads(line))), flush=True)
