"""Posts alerts to a webhook, as Slack takes them."""

import html
import json
import os
from collections.abc import Sequence

from busylog import masking
from busylog.errors import SubscriberError
from busylog.events import Alert
from busylog.subscribers.base import Run, Subscriber

_LONGEST_TEXT = 3000


class Webhook(Subscriber):
    """`url` is `BUSYLOG_WEBHOOK_URL` by default. It is a secret, and is masked in files and messages."""

    accepts = (Alert,)

    def __init__(self, url: str | None = None, *, timeout: float = 10.0) -> None:
        import urllib.request  # noqa: F401  On the caller's thread, where a fork can't interrupt it.

        url = (url or os.environ.get("BUSYLOG_WEBHOOK_URL") or "").strip()
        if not url.startswith(("https://", "http://")):
            raise SubscriberError("Webhook needs an http or https URL: pass it, or set BUSYLOG_WEBHOOK_URL")
        masking.add_secret(url)
        self._url, self._timeout = url, timeout

    def open(self, run: Run) -> None:
        self._run = run
        self._sent: list[Alert] = []

    def write(self, events: Sequence[Alert]) -> None:
        for event in events:
            if event not in self._sent:  # A batch that failed half-way comes again.
                self._post(event)
                self._sent.append(event)
        self._sent.clear()

    def _post(self, alert: Alert) -> None:
        import urllib.error
        import urllib.request

        run = self._run.dir.name if self._run.dir else self._run.id
        text = f"[{alert.level.upper()}] {run}: {alert.title}\n{alert.text[-_LONGEST_TEXT:]}".rstrip()
        payload = json.dumps({"text": html.escape(text, quote=False), "mrkdwn": False}).encode()
        # Errors are reworded, as the library's own may quote the URL.
        try:
            request = urllib.request.Request(self._url, payload, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=self._timeout).close()
        except urllib.error.HTTPError as error:
            error.close()
            if error.code >= 500 or error.code in (408, 429):
                raise ConnectionError(f"the webhook answered {error.code}") from None
            raise ValueError(f"the webhook refused an alert with {error.code}") from None
        except Exception as error:
            raise ConnectionError(
                f"the webhook can't be reached ({type(getattr(error, 'reason', error)).__name__})"
            ) from None
