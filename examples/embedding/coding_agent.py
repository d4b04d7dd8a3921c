"""mini-swe-agent, stopped in a command and then continued: `python -m examples.embedding.coding_agent`."""

import json
import os
import tempfile
import threading
import time
from pathlib import Path

os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_SILENT_STARTUP": "1"}  # They are read on import.

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

import agentfsm as fsm
from examples.loopback import Call, ScriptedModel


@fsm.write(on_uncertain="tell", timeout=30)
def bash(command: str, cwd: str):
    """The model can look for itself, so a command that gives no answer holds nothing."""
    return fsm.run_process_sync(f"exec 2>&1; {command}", shell=True, cwd=cwd)


def unfinished(why: str, output: str = "") -> dict:
    return {"output": output, "returncode": -1, "exception_info": why}


class Shell(LocalEnvironment):
    def execute(self, action: dict, cwd: str = "", *, timeout: int | None = None) -> dict:
        try:
            done = bash(action["command"], cwd or self.config.cwd)
        except fsm.MayHaveHappened as doubt:
            return unfinished(str(doubt), doubt.output)
        output = {"output": done.stdout, "returncode": done.returncode, "exception_info": ""}
        self._check_finished(output)
        return output


class Model(LitellmModel):
    @fsm.model(usage=lambda message: message["extra"]["response"]["usage"])
    def query(self, messages: list[dict], **options) -> dict:
        return super().query(messages, **options)


class Agent(DefaultAgent):
    """It goes on from the trajectory at `output_path`, which is saved after each step, however that ends."""

    def step(self) -> list[dict]:
        if self.n_calls == 0 and self.config.output_path.exists():
            self.messages = json.loads(self.config.output_path.read_text())["messages"]
        return super().step()

    def execute_actions(self, message: dict) -> list[dict]:
        outputs = []
        try:
            for action in message["extra"]["actions"]:
                outputs.append(self.env.execute(action))
        except Exception:
            raise
        except BaseException:  # A stop. Any commands after this one are reported as not executed.
            outputs.append(unfinished("The run was stopped. This command may have run, wholly or in part."))
            self.observe(message, outputs)
            raise
        return self.observe(message, outputs)

    def observe(self, message: dict, outputs: list[dict]) -> list[dict]:
        return self.add_messages(*self.model.format_observation_messages(message, outputs, self.get_template_vars()))


def main(scripted: ScriptedModel, folder: Path) -> None:
    def agent() -> Agent:
        client = {"api_base": scripted.openai_url, "api_key": "none"}
        model = Model(
            model_name="openai/scripted", model_kwargs=client, context_window=128_000, cost_tracking="ignore_errors"
        )
        prompts = {"system_template": "You have a shell.", "instance_template": "{{task}}"}
        return Agent(model, Shell(cwd=str(folder)), output_path=folder / "trajectory.json", **prompts)

    def stop_it_midway() -> None:
        while not (folder / "build.log").exists():
            time.sleep(0.01)
        run.cancel()

    run = fsm.Run(conversation="task-1", grace=1)
    threading.Thread(target=stop_it_midway, daemon=True).start()
    try:
        run.execute_sync(agent().run, "Build the project.")
    except fsm.RunStopped as stopped:
        print(stopped.outcome)

    result = fsm.Run(conversation="task-1").execute_sync(agent().run, "Build the project.")
    stopped_call, check, _ = (message.text for message in scripted.requests[-1].history if message.role == "tool")
    print("The model was told:", stopped_call, "It checked:", check, sep="\n")
    print("The build's log:", result["submission"].split())


COMMANDS = (
    "echo $$ >pid; echo compiled >>build.log; sleep 20; echo linked >>build.log",
    "kill -0 $(cat pid) 2>/dev/null || echo The build is no longer running.",
    "echo linked >>build.log",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat build.log",
)

if __name__ == "__main__":
    script = [Call("bash", {"command": command}) for command in COMMANDS]
    with ScriptedModel(script) as scripted, tempfile.TemporaryDirectory() as folder:
        main(scripted, Path(folder))
