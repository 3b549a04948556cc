"""Permits and reservations, in `with` blocks and in the middleware."""

import asyncio
import time
import unittest
from wsgiref.util import setup_testing_defaults

from support import AGENT, PATIENCE, Relay, eventually, new_key

import tranche
from tranche import Budget, Check, Reason

BRIEF_TTL = 6


class Holding(unittest.IsolatedAsyncioTestCase):
    def setUp(self):
        self.key, self.relay = new_key(), Relay(self)
        self.direct = self.enterContext(tranche.Client(AGENT, timeout=PATIENCE))
        self.blocking = self.enterContext(tranche.Client(self.relay.url, timeout=PATIENCE))
        self.stream = Check("streams", self.key)

    async def asyncSetUp(self):
        self.client = await self.enterAsyncContext(tranche.AsyncClient(self.relay.url, timeout=PATIENCE))

    def left(self, policy="tokens"):
        return self.direct.check(policy, self.key, 0).remaining

    def held(self, check=None):
        try:
            with self.direct.permit(check or self.stream):
                return False
        except tranche.Denied as denied:
            self.assertEqual(denied.decision.reason, Reason.OVER_LIMIT)
            return True

    async def until(self, condition):
        await asyncio.to_thread(eventually, condition)

    async def cancel(self, task):
        task.cancel()
        with self.assertRaises(asyncio.CancelledError):
            await task


class Permits(Holding):
    def test_an_exception_releases(self):
        with self.assertRaises(KeyError), self.blocking.permit(Check("api", self.key), self.stream) as permit:
            self.assertEqual([d.concurrent for d in permit.decisions], [False, True])
            self.assertTrue(self.held())
            raise KeyError
        self.assertFalse(self.held())
        self.assertEqual(self.left("api"), 2)

    def test_a_failed_release_is_repeated(self):
        with self.blocking.permit(self.stream):
            self.relay.down = True
        self.assertTrue(self.held())
        self.relay.down = False
        eventually(lambda: not self.held())

    async def test_cancellation_releases_even_if_it_is_repeated(self):
        inside = asyncio.Event()

        async def work():
            async with self.client.permit(self.stream):
                inside.set()
                await asyncio.sleep(PATIENCE)

        task = asyncio.create_task(work())
        await inside.wait()
        for _ in range(5):
            task.cancel()
            await asyncio.sleep(0)
        await self.client.aclose()
        self.assertFalse(self.held())

    async def test_a_permit_that_arrives_after_cancellation_is_released(self):
        self.relay.replies.clear()
        task = asyncio.create_task(self.enterAsyncContext(self.client.permit(self.stream, Check("api", self.key))))
        await self.until(lambda: self.relay.calls)
        await self.cancel(task)
        self.relay.replies.set()
        await self.client.aclose()
        self.assertEqual(self.relay.calls, ["Acquire", "Release"])
        self.assertFalse(self.held())

    async def test_a_timeout_in_the_block_is_not_a_loss(self):
        with self.assertRaises(TimeoutError):
            async with self.client.permit(self.stream), asyncio.timeout(0):
                await asyncio.sleep(PATIENCE)


class Reservations(Holding):
    def reserve(self, **more):
        return self.blocking.reserve("tokens", self.key, 40, **more)

    def test_settling_adjusts_every_budget_and_frees_the_permit(self):
        with self.reserve(also=[Budget("daily", self.key)], checks=[self.stream]) as reservation:
            self.assertEqual((reservation.cost, self.left("daily"), self.held()), (40, 20, True))
            self.assertEqual(reservation.settle(15), tranche.Settlement(refunded=25, charged=0, shortfall=0))
            self.assertRaises(tranche.Invalid, reservation.debit, 1)
        eventually(lambda: (self.left(), self.left("daily"), self.held()) == (85, 45, False))
        self.assertEqual(self.relay.calls, ["Reserve", "Settle"])

    def test_the_tightest_budget_decides(self):
        with self.reserve(also=[Budget("daily", self.key)]) as reservation:
            self.assertEqual(reservation.debit(90).granted, 60)
        with self.assertRaises(tranche.Denied) as denied, self.reserve(also=[Budget("daily", self.key)]):
            self.fail("the block ran")
        self.assertEqual(denied.exception.decision.reason, Reason.OVER_LIMIT)
        eventually(lambda: self.left() == 40)

    def test_a_budget_must_be_one(self):
        self.assertRaisesRegex(tranche.Invalid, "Budget", self.enterContext, self.reserve(also=["daily"]))

    def test_a_block_that_does_not_settle_pays_its_debits_or_else_its_estimate(self):
        with self.assertRaises(KeyError), self.reserve() as reservation:
            self.assertTrue(reservation.debit(3) and reservation.debit(4))
            raise KeyError
        eventually(lambda: self.left() == 93)
        with self.reserve():
            pass
        eventually(lambda: self.left() == 53)

    def test_a_settlement_in_an_outage_is_repeated(self):
        with self.assertRaises(tranche.Unavailable), self.reserve() as reservation:
            self.relay.down = True
            reservation.settle(5)
        self.relay.down = False
        eventually(lambda: self.left() == 95)

    async def test_cancellation_settles(self):
        async def work():
            async with self.client.reserve("tokens", self.key, 40, checks=[self.stream]) as reservation:
                await reservation.debit(7)
                asyncio.current_task().cancel()
                await asyncio.sleep(PATIENCE)

        await asyncio.wait([asyncio.create_task(work())])
        eventually(lambda: (self.left(), self.held()) == (93, False))

    async def test_a_block_whose_only_debit_is_cancelled_does_not_pay_its_estimate(self):
        async with self.client.reserve("tokens", self.key, 40) as reservation:
            self.relay.replies.clear()
            debit = asyncio.create_task(reservation.debit(7))
            await self.until(lambda: "Debit" in self.relay.calls)
            await self.cancel(debit)
            self.relay.replies.set()
        await self.until(lambda: self.left() in (93, 100))  # The agent may have made the debit.

    async def test_one_that_arrives_after_cancellation_is_refunded(self):
        self.relay.replies.clear()
        task = asyncio.create_task(self.enterAsyncContext(self.client.reserve("tokens", self.key, 40)))
        await self.until(lambda: self.left() == 60)
        await self.cancel(task)
        self.relay.replies.set()
        await self.until(lambda: self.left() == 100)


async def call_asgi(app, kind="http"):
    sent = []

    async def receive():
        return {"type": f"{kind}.connect"}

    async def send(event):
        sent.append(event)

    await app({"type": kind, "path": "/", "headers": [], "client": None}, receive, send)
    return sent


def call_wsgi(app):
    environ = {}
    setup_testing_defaults(environ)
    return app(environ, lambda *_: None)


class Middleware(Holding):
    def test_wsgi_holds_a_permit_until_the_response_is_closed(self):
        app = tranche.WSGIMiddleware(lambda *_: iter([b"a"]), self.blocking, ["streams"], key=lambda _: self.key)
        body = call_wsgi(app)
        self.assertTrue(self.held())
        body.close()
        self.assertFalse(self.held())

    def test_wsgi_releases_when_the_application_raises(self):
        app = tranche.WSGIMiddleware(lambda *_: 1 / 0, self.blocking, ["streams"], key=lambda _: self.key)
        self.assertRaises(ZeroDivisionError, call_wsgi, app)
        self.assertFalse(self.held())

    async def test_a_websocket_is_closed_if_the_server_cannot_send_a_status(self):
        app = tranche.ASGIMiddleware(None, self.client, ["none"])
        self.assertEqual(await call_asgi(app, "websocket"), [{"type": "websocket.close"}])

    def test_wrong_settings_are_refused(self):
        self.assertRaises(TypeError, tranche.ASGIMiddleware, None, self.blocking, ["api"])
        self.assertRaises(TypeError, tranche.WSGIMiddleware, None, self.client, ["api"])
        for limits in ([], "api"):
            self.assertRaises(tranche.Invalid, tranche.WSGIMiddleware, None, self.blocking, limits)


class Renewal(Holding):
    """All of these outlast a real ttl, so they share one wait."""

    async def test_permits_outlast_their_ttl_unless_the_agent_is_out_of_reach(self):
        checks = [Check("brief", new_key()) for _ in range(4)]
        reachable = await self.enterAsyncContext(tranche.AsyncClient(AGENT, timeout=PATIENCE))
        kept = [
            self.enterContext(self.direct.permit(checks[0])),
            self.enterContext(self.direct.reserve("tokens", self.key, 1, checks=[checks[1]])).permit,
        ]
        cut_off = self.enterContext(self.blocking.permit(checks[2]))
        stream = call_wsgi(tranche.WSGIMiddleware(lambda *_: [b"a"], self.blocking, ["brief"], key=lambda _: new_key()))
        self.addCleanup(stream.close)
        running, ended = asyncio.Semaphore(0), asyncio.Event()

        async def app(_scope=None, _receive=None, _send=None):
            running.release()
            await ended.wait()

        async def work():
            async with self.client.permit(Check("brief", new_key())):
                await app()

        def request(fail_open):
            limited = tranche.ASGIMiddleware(app, self.client, ["brief"], key=lambda _: new_key(), fail_open=fail_open)
            return asyncio.create_task(call_asgi(limited))

        async with reachable.permit(checks[3]) as permit:
            block, stopped, failing_open = asyncio.create_task(work()), request(False), request(True)
            for _ in range(3):
                await running.acquire()
            self.relay.down, cut_at = True, time.monotonic()
            with self.assertRaises(tranche.PermitLost):
                await block
            self.assertEqual((await stopped)[0]["status"], 503)
            await asyncio.sleep(cut_at + BRIEF_TTL + 0.5 - time.monotonic())

            self.assertEqual([p.lost for p in [*kept, permit, cut_off]], [False, False, False, True])
            self.assertEqual([self.held(checks[i]) for i in (0, 1, 3)], [True] * 3)
            self.assertRaises(tranche.PermitLost, cut_off.raise_if_lost)
            self.assertRaises(tranche.PermitLost, list, stream)
            self.assertFalse(failing_open.done())
            self.relay.down = False
            ended.set()
            await failing_open
