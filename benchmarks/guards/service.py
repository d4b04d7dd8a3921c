"""What each library guards: a sync refund over HTTP, and a lookup by the key that went with it."""

import json
from contextlib import closing
from http.client import HTTPConnection

LEASE = 5
"""Seconds until a dead process's write can be taken over. That is agentfsm's; the others' defaults are longer."""


class Service:
    url = None
    """Where the next request goes. With none, a refund does nothing, so that only its guard is timed."""

    def refund(self, order, key, connection=HTTPConnection):
        if self.url is None:
            return {"order_id": order}
        return self._request(connection, "POST", "/refunds", {"order_id": order, "cents": 1999}, key)[1]

    def find(self, key):
        """The refund, or `None` if there has been none. An error if the service can't say."""
        status, refund = self._request(HTTPConnection, "GET", f"/refunds?key={key}")
        return {200: refund, 404: None}[status]

    def _request(self, connect, method, route, body=None, key=""):
        with closing(connect(self.url.removeprefix("http://"), timeout=60)) as connection:
            connection.request(method, route, body and json.dumps(body), {"Idempotency-Key": key})
            reply = connection.getresponse()
            return reply.status, json.load(reply)


service = Service()
