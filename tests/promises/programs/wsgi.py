"""A web application. `gunicorn --preload -k gevent` imports it, and agentfsm with it, before gevent patches."""

import time

import agentfsm as fsm


def agent(seconds):
    reply = fsm.model(lambda: time.sleep(seconds) or "answered")()
    return fsm.write(str)(reply)


def app(environ, start_response):
    run = fsm.Run(deadline=1, grace=0.5)
    try:
        answer = run.execute_sync(agent, float(environ["QUERY_STRING"]))
    except fsm.RunStopped:
        answer = run.state
    start_response("200 OK", [])
    return [answer.encode()]
