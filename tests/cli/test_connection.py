"""Checks the connection against responses that a real API server is hard to make give."""

import itertools

import pytest

from laststep_cli.cluster.connection import ApiError


def test_a_request_escapes_the_name_and_sends_the_token_without_its_newline(server, connect):
    assert connect((200, {"kind": "TrainingJob"})).job("a?b") == {"kind": "TrainingJob"}
    ((path, _, headers),) = server.requests
    assert path == "/apis/laststep.dev/v1/namespaces/team/trainingjobs/a%3Fb"
    assert headers["Authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {"message": "Unauthorized"}), "log in again"),
        ((502, b"Bad Gateway\n"), "^502: Bad Gateway$"),
        ((302, b"Found"), "^302: Found$"),
        ((200, b"<html>"), "is not a Kubernetes API server"),
    ],
)
def test_a_bad_response_is_explained_and_not_retried(server, connect, response, message):
    with pytest.raises(ApiError, match=message):
        connect(response).job("gpt")
    assert len(server.requests) == 1


def test_a_failure_of_tls_is_explained(connect):
    with pytest.raises(ApiError, match=r"^no answer from https://[\d.:]+: \[SSL"):
        connect(scheme="https").job("gpt")


def test_a_log_keeps_a_last_line_that_has_no_newline(server, connect):
    lines = connect((200, b"one\n\ntwo")).log_lines("gpt-0", 60, tailLines=3, sinceTime=None)
    assert list(lines) == [b"one\n", b"\n", b"two"]
    assert server.requests[0][:2] == ("/api/v1/namespaces/team/pods/gpt-0/log", {"tailLines": "3"})


@pytest.mark.parametrize("code", [410, 500])
def test_a_watch_goes_on_from_its_last_event_and_lists_again_after_an_error(server, connect, code):
    def at(version):
        return {"metadata": {"resourceVersion": version}}

    connection = connect(
        (200, at("1") | {"items": []}),
        (200, {"type": "ADDED", "object": at("2")}),
        (200, {"type": "ERROR", "object": {"code": code, "reason": "Expired", "message": "old"}}),
        (200, at("3") | {"items": []}),
    )
    changes = itertools.islice(connection.watch_jobs(until=None), 3)
    assert [change.starts_list for change in changes] == [True, False, True]
    versions = [query.get("resourceVersion") for _, query, _ in server.requests]
    assert versions == [None, "1", "2", None]
