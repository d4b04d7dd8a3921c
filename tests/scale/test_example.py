import os
import re
import subprocess
import sys

import pytest

from tests.scale.fleet import ROOT

pytestmark = pytest.mark.scale


def output_of(*arguments, **environment):
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, *arguments], **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_two_worker_deployment_pays_each_refund_once(temporal, postgres_url):
    shown = output_of("-m", "examples.two_workers", AGENTFSM_STORE=postgres_url, TEMPORAL_ADDRESS=temporal.address)
    assert re.findall(r"Run \w+: (\w+)", shown) == ["completed", "completed", "cancelled"]
    assert re.findall(r"asked for: (\d), paid: (\d)", shown) == [("1", "1"), ("1", "1"), ("0", "0")]
    assert "refund replayed" in shown
    assert "Answer: Refund(id='re_2', cents=1999)" in shown
