import subprocess
import sys
from pathlib import Path

import pytest

FRAMEWORKS = ("openai_agents_sdk", "pydantic_ai_agent", "langchain_agent", "langgraph_graph", "google_adk_agent")
PRINTS = {
    **{name: ["effect_uncertain", "may have happened", "Refunds made: 1"] for name in (*FRAMEWORKS, "strands_agent")},
    "openai_loop": ["7 of kettle in stock", "interrupted", "We have 7."],
    "anthropic_loop": ["Your refund is re_1.", "Refunds made: 1"],
    "coding_agent": ["cancelled", "may have run", "no longer running.", "['compiled', 'linked']"],
    "mcp_client": ["search timed out", "The server has stopped its search."],
}


@pytest.mark.parametrize("name", PRINTS)
def test_an_example_shows_what_it_says(name, monkeypatch, tmp_path):
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    command = [sys.executable, "-m", f"examples.embedding.{name}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [text for text in PRINTS[name] if text not in done.stdout] == []
