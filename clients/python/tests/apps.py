"""A FastAPI and a Flask application, with a limited part for each of the settings in $ROUTES."""

import json
import os
from contextlib import asynccontextmanager

import fastapi
import flask
from fastapi.responses import PlainTextResponse
from werkzeug.middleware.dispatcher import DispatcherMiddleware

import tranche

ROUTES = json.loads(os.environ["ROUTES"])


def tenant(request):
    return request.header("X-Tenant")


def settings(route, kind):
    return {
        "client": kind(route["agent"], timeout=30),
        "limits": route["policies"] + [tranche.Limit(policy, key=tenant) for policy in route["tenantPolicies"] or []],
        "key": None if route["byAddress"] else tenant,
        "cost": lambda request: int(request.header("X-Cost") or 1),
        "skip": lambda request: request.path.endswith("/free"),
        "trusted_proxies": ["127.0.0.1"],
        "fail_open": route["failOpen"],
    }


def layers(route):
    """The settings of a part's middlewares, innermost first."""
    return [*layers(route["inner"]), route] if route["inner"] else [route]


def make_fastapi():
    @asynccontextmanager
    async def lifespan(_):
        yield {"greeting": "served\n"}

    def page(request: fastapi.Request):
        return PlainTextResponse(request.state.greeting)

    async def socket(websocket: fastapi.WebSocket):
        await websocket.accept()
        await websocket.close()

    app = fastapi.FastAPI(lifespan=lifespan)
    # This one limits nothing, but the lifespan that sets the greeting must pass through it.
    app.add_middleware(tranche.ASGIMiddleware, **settings(ROUTES["one"], tranche.AsyncClient) | {"skip": bool})
    for name, route in ROUTES.items():
        part = fastapi.FastAPI()
        for layer in layers(route):
            part.add_middleware(tranche.ASGIMiddleware, **settings(layer, tranche.AsyncClient))
        part.get("/{page}")(page)
        part.websocket("/socket")(socket)
        app.mount(f"/{name}", part)
    return app


def make_flask():
    parts = {}
    for name, route in ROUTES.items():
        part = parts[f"/{name}"] = flask.Flask(name)
        part.get("/<page>")(lambda page: flask.Response("served\n", mimetype="text/plain"))
        for layer in layers(route):
            part.wsgi_app = tranche.WSGIMiddleware(part.wsgi_app, **settings(layer, tranche.Client))
    app = flask.Flask(__name__)
    app.wsgi_app = DispatcherMiddleware(app.wsgi_app, parts)
    return app
