import anyio
import httpx
import pytest

from examples.loopback import Payments


@pytest.fixture
def payments():
    with Payments() as payments:
        yield payments


@pytest.fixture
def http(payments):
    with httpx.Client(base_url=payments.url, verify=False) as http:
        yield http


def refund(http, key="k", cents=5):
    return http.post("/refunds", json={"order_id": "42", "cents": cents}, headers={"Idempotency-Key": key})


def lookup(http):
    return http.get("/refunds", params={"key": "k"}).status_code


def test_a_repeat_lands_twice_unless_keys_are_honoured(payments, http):
    assert lookup(http) == 404
    assert [refund(http).json()["id"] for _ in range(2)] == ["re_1", "re_2"]
    payments.honour_keys = True
    assert refund(http).json()["id"] == "re_1"
    assert refund(http, cents=6).status_code == 422
    assert (lookup(http), payments.landed.count, payments.arrived.count) == (200, 2, 4)
    assert http.get("/orders/42").json()["refunded_cents"] == 10


@pytest.mark.parametrize(("fault", "landed"), [("lose_request", 0), ("lose_reply", 1)])
def test_a_dropped_connection(payments, http, fault, landed):
    payments.fail_next(fault)
    with pytest.raises(httpx.TransportError):
        refund(http)
    assert len(payments.refunds) == landed


@pytest.mark.parametrize(
    ("fault", "status", "landed"),
    [("decline", 402, 0), ("error_before_landing", 500, 0), ("error_after_landing", 500, 1)],
)
def test_an_error(payments, http, fault, status, landed):
    payments.fail_next(fault)
    assert (refund(http).status_code, len(payments.refunds)) == (status, landed)


async def hang_up(payments, fault):
    payments.fail_next(fault)
    async with httpx.AsyncClient(base_url=payments.url, verify=False) as http, anyio.create_task_group() as tasks:
        tasks.start_soon(refund, http)
        await payments.held.reached()
        tasks.cancel_scope.cancel()
    await payments.hung_up.reached()


@pytest.mark.parametrize(
    ("fault", "status"), [("hang", 404), ("hang_before_landing", 409), ("hang_after_landing", 200)]
)
async def test_what_a_lookup_says_after_the_client_hung_up(payments, http, fault, status):
    await hang_up(payments, fault)
    assert lookup(http) == status


async def test_a_held_request_lands_after_its_client_has_gone(payments, http):
    payments.honour_keys = True
    await hang_up(payments, "hang_before_landing")
    assert refund(http).status_code == 409
    payments.release()
    await payments.landed.reached()
    assert (lookup(http), len(payments.refunds), payments.hung_up.count) == (200, 1, 1)


def test_a_void_takes_a_refund_back_and_refuses_the_key(payments, http):
    refund(http)
    assert http.post("/voids", json={"key": "k"}).json()["voided"] == 1
    assert (refund(http).status_code, lookup(http), payments.refunds) == (410, 404, [])
