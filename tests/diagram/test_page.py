"""The run's page, in a browser."""

import threading

import pytest
from attrs import evolve

import agentfsm as fsm
from agentfsm import diagram
from agentfsm.machine.effects import Effect
from agentfsm.machine.records import Record
from agentfsm.machine.run import RunMachine
from agentfsm.machine.step import StepKind, StepMachine
from tests.diagram.machines import SUPPORT


class Journal:
    """Drives the real machines on a clock of its own, so that each position on the page is known."""

    def __init__(self):
        self.run, self.records, self.now = RunMachine(), [], 0.0

    def take(self, machine, trigger, fire=None, **fields):
        source = machine.state
        edge = fire() if fire else machine.attempt(trigger)
        row = {"trigger": trigger, "source": source, "dest": machine.state, "row": edge.row_id}
        where = {"run_id": "r1", "at": self.now, "machine": machine.definition.name}
        self.records.append(Record(**row, **where, stop_reason=self.run.stop_reason, **fields))

    def step(self, name, kind, seconds, ending="succeed"):
        step = StepMachine(StepKind(kind), self.run)
        fields = {"step_id": str(len(self.records)), "tool_name": name, "kind": step.kind}
        self.take(self.run, "start_model" if kind == "model" else "start_tool")
        self.take(step, "start", **fields)
        self.now += seconds
        if ending == "cancel":
            self.take(self.run, "cancel")
            self.now += 1
            self.run.unknown = 1
        self.take(step, ending, **fields)
        self.take(self.run, "step_ended", lambda: self.run.end_step(model=kind == "model"))
        return step, fields


def cut_off_in_a_write(name="refund"):
    journal = Journal()
    journal.step("ask", "model", 2)
    journal.step("find_order", "read", 1)
    journal.step("ask", "model", 2)
    write, fields = journal.step(name, "write", 4, "cancel")
    journal.take(journal.run, "quiesced")
    journal.take(journal.run, "settle")
    journal.now += 86400
    journal.take(write, "confirm", by="support", effect_status="confirmed", **fields)
    return journal.records


@pytest.fixture
def show(page, tmp_path):
    def show(*args, **kwargs):
        path = tmp_path / "run.html"
        path.write_text(diagram.run_page(*args, **kwargs), "utf-8")
        noise = []
        page.on("request", lambda request: noise.append(request.url))
        page.on("console", lambda message: noise.append(message.text))
        page.goto(path.as_uri())
        assert noise == [path.as_uri()]

    return show


def test_the_rows_taken_are_numbered_on_the_diagram(page, show):
    show(cut_off_in_a_write())
    assert page.title() == "Run r1: effect_uncertain"
    labels = [" ".join(text.split()) for text in page.locator("svg .label.marked").all_text_contents()]
    assert set(labels) >= {
        "start_model [may_start, turns_left, budget_left, not limit_met] by agent #1 #5",
        "start_tool [may_start, tool_budget_left, not limit_met] by agent #3 #7",
        "step_ended [idle] #2 #6",
        "step_ended [idle]¹ #4",
    }
    assert any(label.startswith("cancel by caller or agent #8 from running_tools deadline") for label in labels)
    assert "↻ step_ended #9" in " ".join(page.locator("#run-stopping").text_content().split())
    # Both calling_model and running_tools were visited, but no row between them was taken.
    assert len(labels) == 7
    assert page.locator("#path tbody tr").count() == 11


def test_the_timeline_puts_the_stop_inside_the_write(page, show):
    show(cut_off_in_a_write())
    write = page.locator(".entry[data-kind=write]")
    lane, bar, stop = (write.locator(part).bounding_box() for part in (".lane", "b", "i"))
    places = [(x - lane["x"]) / lane["width"] for x in (bar["x"], stop["x"], bar["x"] + bar["width"])]
    assert places == pytest.approx([0.5, 0.9, 1], abs=0.01)
    assert "effect_uncertain → confirmed by support" in write.inner_text()
    assert page.locator("[data-kind=stop] > *").all_inner_texts() == [
        "cancel stop",
        "",
        "at 9.00 s",
        "It was cancelled.",
    ]


def test_names_stay_text_and_results_stay_out(page, show):
    name = '</td><img src="x"> $id'
    effect = Effect(idempotency_key="k1", tool_name=name, subject=name, result='"card 4242"')
    show([evolve(record, run_id=name) for record in cut_off_in_a_write(name)], [effect])
    assert page.locator("img").count() == 0
    assert page.locator("#writes td").all_inner_texts() == [f"{name} for {name}", "in_flight", "k1"]
    assert "card 4242" not in page.content()


def test_a_long_run_that_has_not_ended(page, show):
    journal = Journal()
    for _ in range(50):
        journal.step("ask", "model", 0)
    show(journal.records[:-2])
    assert "#1 #3 … #99 (50 times)" in page.locator("svg").text_content()
    assert "It has not ended." in page.inner_text("body")
    assert page.locator(".result").last.inner_text() == "running"


def test_phases_children_and_rows_of_an_older_table(page, show):
    first, *rest = cut_off_in_a_write()
    phase = evolve(first, machine="phase", trigger="refund", source="triage", dest="review", row="refund -> review")
    show([evolve(first, row="gone"), phase, *rest, evolve(first, run_id="child")], run_id="r1", phases=SUPPORT)
    assert page.title() == "Run r1: effect_uncertain"
    assert page.locator("#support-review.marked").count() == 1
    assert page.locator("#support-refunding.marked").count() == 0
    assert "gone" in page.text_content("#path")


def test_without_graphviz_the_page_lacks_only_the_diagram(page, show, no_graphviz):
    show(cut_off_in_a_write())
    assert "agentfsm[render]" in page.inner_text("#diagram")
    assert page.locator(".entry").count() == 5


def test_a_real_run_from_its_store(page, show, tmp_path):
    released = threading.Event()

    @fsm.write(subject=lambda order: order)
    def refund(order):
        run.cancel()
        released.wait()

    def agent():
        fsm.Run().execute_sync(fsm.model(lambda: "scripted", name="ask"))
        run.fire("refund", cents=100)
        refund("42")

    with fsm.open_store(tmp_path / "runs.db") as store:
        run = fsm.Run(id="real", store=store, phases=SUPPORT, grace=1)
        with pytest.raises(fsm.EffectUncertain):
            run.execute_sync(agent)
        with store.transaction(write=False) as stored:
            show(stored.journal("real"), stored.effects_of("real"), phases=SUPPORT)
        released.set()
    assert page.title() == "Run real: effect_uncertain"
    assert page.locator(".name").all_inner_texts() == [
        *("child 1 run", "ask model in child 1", "refund phase", "refund for 42 write", "cancel stop")
    ]
    assert page.locator("#writes td").all_inner_texts()[:2] == ["refund for 42", "uncertain"]
    assert page.locator("#run-effect_uncertain.marked, #support-refunding.marked").count() == 2
    assert "from running_tools" in page.locator(".label.marked", has_text="deadline, fail").text_content()


@pytest.mark.parametrize("width", [390, 1280])
def test_the_first_screen_of_a_long_run_has_the_doubt_and_no_result_is_off_the_side(page, show, width):
    think, unanswered = fsm.model(lambda: "scripted", name="think"), {"2", "3"}

    @fsm.write(subject=lambda order: f"order {order}")
    def refund(order):
        if order in unanswered:
            raise ConnectionResetError

    def agent():
        for _ in range(100):
            think()
        for order in "123":
            refund(order)

    store = fsm.open_store(":memory:")
    with pytest.raises(fsm.EffectUncertain):
        fsm.Run(id="long", store=store, max_turns=None).execute_sync(agent)
    fsm.resolve(fsm.uncertain(store)[0].idempotency_key, fsm.Applied(), store)
    with pytest.raises(fsm.EffectUncertain):
        fsm.Run.resume("long", store=store, max_turns=None).execute_sync(agent)
    page.set_viewport_size({"width": width, "height": 700})
    with store.transaction(write=False) as stored:
        show(stored.journal("long"), stored.effects_of("long"))

    assert page.inner_text("#why") == "A write gave no answer, and nothing could settle it in time."
    command = page.locator(".notice", has_text="May have happened: refund for order 3").locator("code").last
    assert command.inner_text() == f"agentfsm resolve {fsm.uncertain(store)[0].idempotency_key} --not-applied"
    assert command.bounding_box()["y"] < 700
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert (page.locator("h3").count(), page.locator(".entry:visible").count()) == (2, 15)
    results = page.locator("[data-kind=write] .result").all_inner_texts()
    assert results[2:] == [
        "replayed, not sent again",
        "replayed, not sent again",
        "effect_uncertain (ConnectionResetError)",
    ]
