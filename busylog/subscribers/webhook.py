"""Posts alerts to a webhook, as Slack or Discord takes them."""

import html
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from busylog._base import masking
from busylog._base.failures import Failure
from busylog.capture.kinds.alert import titled
from busylog.errors import SubscriberError
from busylog.events import Alert
from busylog.subscribers.base import Run, Subscriber

VARIABLE = "BUSYLOG_WEBHOOK_URL"
_LONGEST_TEXT = 3000
_BAD_REDIRECT = "the webhook redirects to an insecure place, in a loop or to nowhere: give its new URL"


class Webhook(Subscriber):
    """Posts each `Alert` to a Slack or Discord webhook.

    It posts `{"text": ...}`, as Slack takes it, or Discord's format if the URL looks like Discord's. A post
    that fails is retried, and `busylog sync RUN --to webhook` posts the alerts that are left. Its name in a
    config is `webhook`.

    Args:
        url: The webhook's http or https URL. The default is the variable `BUSYLOG_WEBHOOK_URL`. The URL is a
            secret, so it is masked in hparams, the config's copy, text, log lines and warnings.
        timeout: The seconds to wait for the server at each post. The default is 10.
    """

    accepts = (Alert,)

    def __init__(self, url: str | None = None, *, timeout: float = 10.0) -> None:
        # Import this now: a fork during an import on the subscriber's thread could hang the child.
        import urllib.request  # noqa: F401

        url = (url or os.environ.get(VARIABLE) or "").strip()
        if not url.startswith(("https://", "http://")):
            raise SubscriberError("Webhook needs an http or https URL: pass it, or set BUSYLOG_WEBHOOK_URL")
        masking.add_secret(url)
        self._url, self._timeout = url, timeout

    def declare_output(self) -> tuple[str, dict[str, Any]]:
        return "webhook", {"address": masking.fingerprint(self._url)}

    def open(self, run: Run) -> None:
        self._run = run
        self._answered: dict[int, Exception | None] = {}

    def write(self, events: Sequence[Alert]) -> None:
        # A batch that failed half-way comes again, so don't post the alerts that the server has answered.
        for event in events:
            if (key := hash(msgspec.msgpack.encode(event))) not in self._answered:
                self._answered[key] = self._post(event)
            if refusal := self._answered[key]:
                raise refusal

    def _payload(self, alert: Alert) -> dict[str, Any]:
        run = self._run.dir.name if self._run.dir else self._run.id
        heading = f"[{alert.level.upper()}] {run}: {titled(alert)}"
        if not re.search(r"/api(/v\d+)?/webhooks/[^/]+/[^/]+/?$", self._url.partition("?")[0]):
            text = f"{heading}\n{alert.text[-_LONGEST_TEXT:]}".rstrip()
            return {"text": html.escape(text, quote=False), "mrkdwn": False}
        # Discord takes 2,000 characters, and shows Markdown as typed only inside a fence.
        text = f"{heading[:300]}\n{alert.text}".rstrip().replace("`", "`\u200b")
        text = text if len(text) <= 1990 else f"{text[:300]}...{text[-1680:]}"
        return {"content": f"```\n{text}\n```", "allowed_mentions": {"parse": []}}

    def _post(self, alert: Alert) -> Exception | None:
        """Returns the error if the alert is refused for good. Errors are reworded, to keep the URL out."""
        import urllib.error
        import urllib.request

        headers = {"Content-Type": "application/json", "User-Agent": "busylog"}
        body = json.dumps(self._payload(alert)).encode()

        class PostsAgain(urllib.request.HTTPRedirectHandler):
            """urllib's own handler would drop the body, and ask for the new place with a GET."""

            def redirect_request(self, old: Any, *answer: Any) -> Any:
                new = urllib.request.Request(answer[-1], body, headers)
                return new if new.type in ("https", old.type) else None

        try:
            request = urllib.request.Request(self._url, body, headers)
            urllib.request.build_opener(PostsAgain).open(request, timeout=self._timeout).close()
        except urllib.error.HTTPError as error:
            error.close()
            error.msg = _BAD_REDIRECT if 300 <= error.code < 400 else "the webhook did not take an alert"
            if Failure.of(error).is_refusal:
                return error
            raise
        except Exception as error:
            cause = type(getattr(error, "reason", error)).__name__
            raise ConnectionError(f"the webhook can't be reached ({cause})") from None
        return None
