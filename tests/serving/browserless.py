"""A client that speaks just enough AG-UI, and can hang up."""

import json
import uuid

import httpx


def said(text):
    return {"id": uuid.uuid4().hex, "role": "user", "content": text}


def approval(interrupt, approved=True):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": approved}}


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, headers={"user": "customer"}, trust_env=False, timeout=30)
        self.thread = uuid.uuid4().hex

    def body(self, *messages, **fields):
        messages = [said(each) if isinstance(each, str) else each for each in messages]
        return {"threadId": self.thread, "runId": uuid.uuid4().hex, "messages": messages, **fields}

    def open(self, body, **options):
        return Stream(self.send(self.build_request("POST", "/agent", json=body, **options), stream=True))

    def ask(self, *messages, **fields):
        return self.open(self.body(*messages, **fields))

    def stop(self, **fields):
        return self.post("/stop", json={"threadId": self.thread, **fields}).raise_for_status().json()


class Stream:
    def __init__(self, response):
        self.response, self.events = response.raise_for_status(), []
        self._coming = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))

    def until(self, kind=None):
        for event in self._coming:
            self.events.append(event)
            if event["type"] == kind:
                return self
        assert kind is None, self.events
        return self

    def of(self, kind, field):
        return [event.get(field) for event in self.until().events if event["type"] == kind]

    @property
    def text(self):
        return "".join(self.of("TEXT_MESSAGE_CONTENT", "delta"))

    @property
    def ending(self):
        return self.until().events[-1]

    @property
    def summary(self):
        return self.ending["metadata"]["agentfsm"]

    @property
    def interrupts(self):
        return self.ending["outcome"]["interrupts"]
