"""The demo, as a process."""

import os
import re
import subprocess
import sys
from pathlib import Path

from examples.loopback import Call, ScriptedModel

ROOT = Path(__file__).parents[2]


def run(*words, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    env |= {"COLUMNS": "400", "AGENTFSM_STORE": ":memory:", **variables}
    process = subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stderr
    return process


def test_each_scene_ends_as_its_title_says():
    process = run(sys.executable, "-m", "examples.refund_agent")
    introduction, *scenes = process.stdout.split("\n\n")
    assert "The model is scripted" in introduction and not process.stderr
    endings = [(re.findall(r"Run \w+: (\w+)", scene), scene.split("asked for: ")[1].strip()) for scene in scenes]
    assert endings == [
        (["completed"], "1, paid: 1"),
        (["cancelled"], "0, paid: 0"),
        (["timed_out"], "0, paid: 0"),
        (["max_turns"], "0, paid: 0"),
        (["effect_uncertain"], "1, paid: 0"),
        (["effect_uncertain", "completed"], "1, paid: 1"),
    ]
    assert "refund replayed" in scenes[-1] and "I have refunded $19.99 for order 46" in scenes[-1]


def test_the_command_runs_it_against_the_endpoint_that_the_environment_names():
    command = Path(sys.executable).with_name("agentfsm"), "run", "examples/refund_agent.py:agent", "Refund order 7"
    with ScriptedModel([Call("refund", {"order_id": "7", "cents": 5}), "Refunded."]) as model:
        process = run(*command, OPENAI_BASE_URL=model.openai_url, OPENAI_MODEL="another")
    assert process.stdout == "Refunded.\n"
    assert [request.model for request in model.requests] == ["another"] * 2
    assert '"cents": 5' in model.requests[-1].history[-1].text
