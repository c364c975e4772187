"""`--allow-origin`, before a plain client and before a browser."""

from contextlib import closing

import pytest
from task_apps import AUTH, KEY, served

from support.chromium import chromium
from support.model import ScriptedModel

pytestmark = pytest.mark.slow
LISTED = "https://app.example"
FETCH = """([url, key]) => fetch(url, {method: "POST",
    headers: {"X-API-Key": key}, body: '{"tasks": [0]}'})
    .then(async reply => [reply.status, JSON.parse(await reply.text()).status], () => "blocked")"""


@pytest.fixture(scope="module")
def site():
    """Any server will do to give a page its origin."""
    with ScriptedModel() as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.fixture(scope="module")
def app(tmp_path_factory, site):
    origins = "--allow-origin", "https://App.example:443/", "--allow-origin", site
    with served(tmp_path_factory.mktemp("cors"), "arithmetic", "--model", "m", *origins) as app:
        yield app


def ask(app, method, path, origin, headers=(), body=None):
    with closing(app.send(path, body, {"Origin": origin, **dict(headers)}, method)) as connection:
        response = connection.getresponse()
        response.read()
    assert response.getheader("Vary") == "Origin"
    return response.status, response.getheader("Access-Control-Allow-Origin")


def test_only_a_listed_origin_may_read_and_it_still_needs_the_key(app):
    assert ask(app, "OPTIONS", "/rollout", LISTED) == (204, LISTED)
    assert ask(app, "GET", "/info", LISTED) == (401, LISTED)
    assert ask(app, "POST", "/traces", LISTED, AUTH, {"tasks": [0]}) == (200, LISTED)
    for other in f"{LISTED}.other.example", "http://app.example", f"{LISTED}:8443", "null":
        assert ask(app, "OPTIONS", "/rollout", other) == (401, None)
        assert ask(app, "GET", "/info", other, AUTH) == (200, None)


@pytest.mark.heavy
def test_a_browser_agrees(app, site):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(site)
        assert page.evaluate(FETCH, [f"{app.url}/traces", KEY]) == [200, "ok"]
        page.goto(site.replace("127.0.0.1", "localhost"))
        assert page.evaluate(FETCH, [f"{app.url}/traces", KEY]) == "blocked"
