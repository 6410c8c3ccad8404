"""A URL means what it means to Apprise, whose own requests are the reference.

Every request is diverted to a loopback server, whatever host it names.
"""

import base64
import json
import logging
import re
from urllib.parse import parse_qsl, urlsplit

import apprise
import pytest
import requests

from flowtrain.callbacks import SendStat
from flowtrain.callbacks.notify import delivery
from flowtrain.callbacks.notify.sender import send_test
from tests.helpers import Crash, hooks, scripted, trained

TITLE, TEXT = "flowtrain: test", "Notifications reach you here."
DISCORD = "123456789012345678/SECRETabcdefghijklmnopqrstuvwxyz"
TEAMS = "workflows/abc/triggers/manual/paths/invoke?api-version=2016-06-01&sig=SECRET"


@pytest.fixture(autouse=True)
def _diverted(server, monkeypatch):
    send = requests.adapters.HTTPAdapter.send

    def divert(self, request, **options):
        request.headers["Meant-For"] = request.url
        request.url = server.url + request.path_url
        return send(self, request, **{**options, "proxies": {}})

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", divert)
    monkeypatch.setattr(apprise.URLBase, "throttle", lambda *args, **options: None)
    monkeypatch.setattr(delivery, "_PAUSES", ())
    server.respond = lambda request: (200, {}, b"ok" if "slack" in address(request) else b"{}")


def address(request):
    return request.headers["Meant-For"]


def both(url, server):
    """The requests of Apprise, and then ours."""
    assert apprise.Apprise(url).notify(TEXT, TITLE, body_format="text")
    theirs, server.requests = server.requests, []
    send_test(url, None)
    return theirs, server.requests


def ntfy_meaning(request):
    levels = {"min": 1, "low": 2, "high": 4, "max": 5, None: 3}
    priority = request.json.get("priority") or levels[request.headers["X-Priority"]]
    return (
        address(request),
        priority,
        [request.json[key] for key in ("topic", "title", "message")],
        [request.headers[key] for key in ("Authorization", "X-Tags", "X-Click", "X-Delay")],
    )


@pytest.mark.parametrize(
    "url",
    [
        "ntfy://topic",
        "ntfys://topic/",
        "NTFY://Topic",
        "ntfy://topic?token=tk_1&priority=high",
        "ntfy://topic?priority=1",
        "ntfy://topic?priority=default",
        "ntfy://topic?to=other",
        "ntfy://?to=topic",
        "ntfy://one,two",
        "ntfy://one/two?mode=cloud",
        "ntfy://user:pass@topic?mode=cloud",
        "ntfy://ntfy.sh/topic",
        "https://ntfy.sh/topic",
        "http://ntfy.sh/topic/",
        "HTTPS://ntfy.sh/topic?token=tk_1&priority=max",
        "https://ntfy.sh/one/two",
        "ntfy://nas/topic",
        "ntfys://nas.test:8443/topic",
        "ntfy://[::1]:81/topic",
        "ntfy://nas.test/one/two",
        "ntfy://nas.test/one,two",
        "ntfy://nas.test?to=topic&mode=private",
        "ntfy://user@nas.test/topic",
        "ntfy://user@nas.test?to=topic",
        "ntfy://tk_1@nas.test/topic",
        "ntfy://plain@nas.test/topic?auth=token",
        "ntfy://user:tk_1@nas.test/topic?auth=token",
        "ntfy://:tk_1@nas.test/topic",
        "ntfy://me%40mail.test:p%40ss+%2F%25@nas.test/topic",
        "ntfy://nas.test/topic?user=me&pass=word",
        "ntfy://user:pass@nas.test/topic?token=tk_1",
        "ntfy://nas.test/topic?token=a+b%2Bc",
        "ntfy://nas.test/topic?tags=a,b&click=https://x.test/y&delay=10m",
    ],
)
def test_ntfy_gets_what_apprise_would_send(url, server):
    theirs, ours = both(url, server)
    assert sorted(map(ntfy_meaning, ours)) == sorted(map(ntfy_meaning, theirs))


@pytest.mark.parametrize(
    "url",
    [
        f"discord://{DISCORD}",
        f"https://discord.com/api/webhooks/{DISCORD}",
        "slack://T1/B2/SECRET",
        "https://hooks.slack.com/services/T1/B2/SECRET",
        "https://hooks.slack.com/triggers/T1/123/SECRET",
        "pbul://o.SECRET",
    ],
)
def test_our_own_messages_go_where_apprises_would(url, server):
    (theirs,), (ours,) = both(url, server)
    assert address(ours).removesuffix("?wait=true") == address(theirs)
    assert TEXT in ours.body.decode()
    if token := ours.headers["Access-Token"]:  # Pushbullet takes it in either place
        assert base64.b64decode(theirs.headers["Authorization"][6:]).decode() == f"{token}:"


THROUGH_APPRISE = [
    f"https://prod-1.westus.logic.azure.com:443/{TEAMS}",
    f"https://a.b.environment.api.powerplatform.com/powerautomate/automations/direct/{TEAMS}",
    "https://chat.googleapis.com/v1/spaces/AAA/messages?key=SECRET&token=SECRET%3D",
    "https://webexapis.com/v1/webhooks/incoming/SECRET" + "a" * 80,
    "https://hooks.slack-gov.com/services/T1/B2/SECRET",
    "https://hooks.slack.com/services/T1/B2/SECRET?to=runs",
    "slack://bot@T1/B2/SECRET/#runs",
    f"https://discord.com/api/webhooks/{DISCORD}?botname=trainer&tts=yes",
    f"discord://{DISCORD}?thread=5",
    "pbul://o.SECRET/phone",
    "json://user:SECRET@hook.test/SECRET?+Key=SECRET",
]


@pytest.mark.parametrize("url", THROUGH_APPRISE)
def test_other_services_and_options_get_apprises_own_request(url, server):
    def whole(request):
        body = re.sub(rb'"ts": [\d.]+', b"", request.body)
        return address(request), dict(request.headers) | {"Content-Length": ""}, body

    theirs, ours = both(url, server)
    assert list(map(whole, ours)) == list(map(whole, theirs))


@pytest.mark.parametrize("status", [200, 302, 403])
@pytest.mark.parametrize(
    "url", [*THROUGH_APPRISE, "ntfy://SECRET?token=SECRET", "https://ntfy.sh/SECRET?tags=a"]
)
def test_no_library_logs_a_secret_and_a_redirect_is_a_failure(url, status, server, caplog, capsys):
    caplog.set_level(1)
    if status == 200:
        send_test(url, None)
    else:
        server.respond = lambda request: (status, {"Location": "/elsewhere"}, b"SECRET")
        with pytest.raises(OSError, match="Could not notify") as caught:
            send_test(url, None)
        assert "SECRET" not in str(caught.value)
    assert {request.method for request in server.requests} == {"POST"}
    assert "SECRET" not in caplog.text + "".join(capsys.readouterr())
    logging.getLogger("apprise").warning("the user's own")
    assert "the user's own" in caplog.text


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("ntfy://nas.test:SECRET/topic", "bad topic, host or port"),  # not for the public server
        ("ntfy://nas.test:99999/SECRET", "must be a URL"),
        ("ntfy://nas.test/topic/SECRET!", "bad topic"),
        ("ntfy://user:SECRET@nas.test", "lacks a topic"),
        ("ntfy://SECRET?auth=token", "has no token"),
        ("ntfy://topic?mode=SECRET", "does not understand this ntfy:// URL"),
        ("https://ntfy.sh", "ntfy"),
        ("https://chat.googleapis.com/v1/spaces/A/messages?key=SECRET", "this gchat:// URL"),
        ("ntfy://SECRET, https://hook.test", "several URLs"),
        ("ntfy://SECRET?priority=high pbul://SECRET", "several URLs"),
    ],
)
def test_a_bad_url_is_refused_and_not_shown(url, problem, caplog):
    caplog.set_level(1)
    with pytest.raises(ValueError, match=problem) as caught:
        SendStat(url, "loss")
    assert "SECRET" not in str(caught.value) + caplog.text
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("url", "secret", "expected"),
    [
        ("https://hook.test/notify/me?format=x", None, "https://hook.test/notify/me?format=x"),
        (f"webhook+https://a.logic.azure.com/{TEAMS}", None, f"https://a.logic.azure.com/{TEAMS}"),
        ("https://ntfy.sh/topic", "whsec_YWJj", "https://ntfy.sh/topic"),
    ],
)
def test_an_unknown_marked_or_signed_address_is_a_json_webhook(url, secret, expected, server):
    send_test(url, secret)
    (request,) = server.requests
    assert (address(request), request.json["type"]) == (expected, "flowtrain.test")


def test_forms_that_apprise_would_misread_keep_their_meaning(server):
    send_test("ntfy://me@mail.test:p@s:é@nas.test/topic", None)
    send_test(f"https://discord.com/api/webhooks/{DISCORD}?thread_id=5", None)
    ntfy, discord = server.requests
    assert address(ntfy) == "http://nas.test/"
    assert base64.b64decode(ntfy.headers["Authorization"][6:]).decode() == "me@mail.test:p@s:é"
    assert dict(parse_qsl(urlsplit(discord.path).query))["thread_id"] == "5"


def test_buttons_go_with_a_login_and_a_priority_but_not_with_two_topics(server):
    url = "https://ntfy.sh/topic?token=tk_1&priority=low"
    trained(SendStat(url, "loss", buttons=True, alerts=False), max_epoch=1)
    fields = server.requests[0].ntfy
    assert (fields["priority"], len(json.loads(fields["actions"]))) == ("2", 2)
    with pytest.raises(ValueError, match="only if the URL has one topic"):
        SendStat("ntfy://one,two", "loss", buttons=True)


def test_through_apprise_a_refused_picture_does_not_cost_the_message(server):
    server.respond = lambda request: (200 if request.path == "/" else 400, {}, b"{}")
    trained(SendStat("ntfy://topic?tags=a", "v", alerts=False), scripted("v", [1, 2]))
    assert [r.json["message"][:3] for r in server.requests if r.path == "/"] == ["v 1", "v 2"]


@pytest.mark.parametrize("options", ["botname=trainer", "thread=5"])
def test_through_apprise_text_mentions_nobody(options, server):
    def fail(self):
        raise Crash("@everyone <@123> *bold*")

    with pytest.raises(Crash):
        trained(SendStat(f"discord://{DISCORD}?{options}", "x"), hooks(before_train=fail))
    (request,) = server.requests
    assert not re.search(r"@everyone|<@123", request.body.decode())
    assert r" \\*bold\\*" in request.body.decode()
