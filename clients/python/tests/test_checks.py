"""Checks, connections and credentials."""

import asyncio
import json
import os
import socket
import ssl
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import AGENT, PATIENCE, Relay, new_key

import tranche
from tranche import Check, Reason
from tranche._address import Proxies


class Awaited:
    """Runs each call of an AsyncClient in a new event loop, so that one test serves both clients."""

    def __init__(self, *args, **settings):
        self._client = tranche.AsyncClient(*args, **settings)

    def __getattr__(self, name):
        return lambda *args: asyncio.run(getattr(self._client, "aclose" if name == "close" else name)(*args))


class Blocking(unittest.TestCase):
    kind = tranche.Client

    def open(self, url=AGENT, **settings):
        client = self.kind(url, **{"timeout": PATIENCE, **settings})
        self.addCleanup(client.close)
        return client

    def test_admits_the_limit_on_one_connection(self):
        relay, key = Relay(self), new_key()
        client = self.open(relay.url)
        decisions = [client.check("api", key) for _ in range(5)]
        self.assertEqual([bool(d) for d in decisions], [True] * 3 + [False] * 2)
        self.assertEqual([d.remaining for d in decisions], [2, 1, 0, 0, 0])
        self.assertEqual(decisions[-1].reason, Reason.OVER_LIMIT)
        self.assertGreater(decisions[-1].retry_after, 0)
        self.assertEqual(relay.connections, 1)

    def test_several_policies_stand_or_fall_together(self):
        client, key = self.open(), new_key()
        outcomes = [client.check_all(Check("tokens", key, 10), Check("api", key, 2)) for _ in range(2)]
        self.assertEqual([bool(outcome) for outcome in outcomes], [True, False])
        self.assertEqual([d.allowed for d in outcomes[1].decisions], [True, False])
        debit = client.debit("tokens", key, 500)
        self.assertEqual((debit.granted, bool(debit)), (90, False))

    def test_large_numbers_and_messages(self):
        client = self.open()
        self.assertEqual(client.check("huge", new_key(), 10**15 - 1).remaining, 1)
        outcome = client.check_all(*(Check("api", new_key() * 32, 0) for _ in range(1000)))
        self.assertEqual([d.limit for d in outcome.decisions], [3] * 1000)

    def test_bad_input_is_not_sent(self):
        relay = Relay(self)
        client = self.open(relay.url)
        for key in ["", "é" * 513, "\udcff", b"k", None]:
            self.assertRaises(tranche.Invalid, client.check, "api", key)
        for cost in [-1, 10**15 + 1, 1.5, False, "1", None]:
            self.assertRaises(tranche.Invalid, client.check, "api", "k", cost)
        for checks in [(), ("api", "k"), ([Check("api", "k")],), (tranche.Budget("api", "k"),)]:
            self.assertRaises(tranche.Invalid, client.check_all, *checks)
        self.assertEqual(relay.calls, [])
        self.assertTrue(client.check("api", new_key() + '"\\\n\0租😀' + "é" * 400))
        self.assertRaisesRegex(tranche.NotFound, "nope", client.check, "nope", "k")
        self.assertRaisesRegex(tranche.Invalid, "permit", client.check, "streams", "k")
        client.close()
        self.assertRaisesRegex(tranche.Error, "closed", client.check, "api", "k")

    def test_bad_settings_are_refused(self):
        for url in ["127.0.0.1:7411", "ftp://127.0.0.1", "http://", "http://127.0.0.1:x", "http://a:b@127.0.0.1", None]:
            self.assertRaises(tranche.Invalid, self.kind, url)
        for timeout in [0, None, "2"]:
            self.assertRaises(tranche.Invalid, self.kind, AGENT, timeout=timeout)
        self.assertRaises(tranche.Invalid, self.kind, AGENT, tls=ssl.create_default_context())
        for token in ["a\r\nb: c", "é", b"bytes", lambda: 1 / 0]:
            self.assertRaisesRegex(tranche.Error, "token", self.open(token=token).check, "api", "k")
        self.assertRaisesRegex(tranche.Error, "404", self.open(AGENT + "/elsewhere").check, "api", "k")

    def test_a_call_whose_reply_is_lost_is_not_sent_again(self):
        relay, key = Relay(self), new_key()
        client = self.open(relay.url)
        self.assertTrue(client.check("api", key))
        relay.lose_replies = True
        with self.assertLogs("tranche"):
            self.assertEqual(client.check("api", key).reason, Reason.UNAVAILABLE)
        relay.lose_replies = False
        self.assertEqual(client.check("api", key, 0).remaining, 1)
        self.assertEqual(len(relay.calls), 3)

    def test_a_connection_that_closed_while_idle_is_replaced(self):
        relay, key = Relay(self), new_key()
        client = self.open(relay.url)
        for _ in range(3):
            self.assertTrue(client.check("api", key))
            relay.hang_up()
        self.assertEqual(relay.connections, 3)

    def test_silence_is_an_outage(self):
        with socket.create_server(("127.0.0.1", 0)) as silent, self.assertLogs("tranche") as log:
            client = self.open(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
            self.assertEqual(client.check("api", new_key()).reason, Reason.UNAVAILABLE)
        self.assertIn("no answer in time", log.output[0])

    def test_tls_and_a_rotating_token(self):
        url, tokens = os.environ["SECURE_AGENT"], ["a-token-that-nobody-knows", os.environ["TOKEN"] + "\n"]
        client = self.open(url, tls=ssl.create_default_context(cafile=os.environ["CA"]), token=tokens.pop)
        self.assertTrue(client.check_all(*(Check("api", new_key() * 32, 0) for _ in range(1000))))
        self.assertRaisesRegex(tranche.Error, "refused", client.check, "api", "k")
        self.assertRaisesRegex(tranche.Error, "certificate", self.open(url).check, "api", "k")

    def test_a_client_certificate(self):
        tls = ssl.create_default_context(cafile=os.environ["CA"])
        tls.load_cert_chain(os.environ["CERT"], os.environ["KEY"])
        client, key = self.open(os.environ["SECURE_AGENT"], tls=tls), new_key()
        self.assertEqual([client.check("api", key).remaining for _ in range(2)], [2, 1])

    def test_threads_get_their_own_answers(self):
        client = self.open()
        with ThreadPoolExecutor(8) as threads:
            left = threads.map(lambda cost: client.check("tokens", new_key(), cost).remaining, range(100))
        self.assertEqual(list(left), list(range(100, 0, -1)))


class Asyncio(Blocking):
    kind = Awaited

    def test_tasks_get_their_own_answers_after_others_are_cancelled(self):
        async def run():
            async with tranche.AsyncClient(AGENT, timeout=PATIENCE) as client:

                def start():
                    return [asyncio.create_task(client.check("tokens", new_key(), cost)) for cost in range(50)]

                await asyncio.gather(*start())
                abandoned = start()
                await asyncio.sleep(0)
                for task in abandoned:
                    task.cancel()
                await asyncio.wait(abandoned)
                return [decision.remaining for decision in await asyncio.gather(*start())]

        self.assertEqual(asyncio.run(run()), list(range(100, 50, -1)))


class Forks(unittest.TestCase):
    def test_a_child_leaves_its_parents_connection_and_permit_alone(self):
        relay, key, child = Relay(self), new_key(), None
        with tranche.Client(relay.url, timeout=PATIENCE) as client:
            try:
                with client.permit(Check("streams", key)):
                    if child := os.fork():
                        self.assertEqual(os.waitpid(child, 0)[1], 0)
                        self.assertEqual((relay.calls, relay.connections), (["Acquire", "Check"], 2))
            finally:
                if child == 0:
                    try:
                        client.check("api", key)
                    finally:
                        os._exit(0)
            self.assertEqual(relay.calls[-1], "Release")
            self.assertEqual(relay.connections, 2)


class Addresses(unittest.TestCase):
    cases = json.loads((Path(__file__).parents[3] / "internal/address/testdata/cases.json").read_text())

    def test_every_way_of_writing_one_is_one_key(self):
        for key, spellings in self.cases["spellings"].items():
            for spelling in [key, *spellings]:
                self.assertEqual(tranche.address_key(spelling), key, spelling)
        for text in self.cases["refused"]:
            with self.subTest(text):
                self.assertRaises(tranche.Invalid, tranche.address_key, text)

    def test_the_client_is_the_last_hop_that_is_not_trusted(self):
        proxies = Proxies(self.cases["trusted"])
        for case in self.cases["clients"]:
            self.assertEqual(proxies.client_key(case["peer"], ",".join(case["forwardedFor"])), case["key"], case)
        self.assertRaisesRegex(tranche.Invalid, "host bits", Proxies, ["10.1.2.3/8"])
