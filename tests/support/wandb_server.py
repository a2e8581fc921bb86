"""Just enough of W&B's service, on loopback, for the real SDK to log to it online."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ARTIFACT = {
    "__typename": "Artifact",
    "id": "a",
    "artifactSequence": {
        "__typename": "ArtifactSequence",
        "name": "file",
        "project": {"id": "p", "internalId": "p", "name": "project", "entity": {"name": "team"}},
    },
    "artifactType": {"name": "file"},
    **dict.fromkeys(["description", "metadata", "updatedAt", "commitHash", "historyStep"]),
    **dict.fromkeys(["versionIndex", "ttlDurationSeconds", "size", "fileCount"], 0),
    "ttlIsInherited": False,
    "tags": [],
    "aliases": [],
    "state": "COMMITTED",
    "digest": "d",
    "createdAt": "2020-01-01",
}


class Service:
    def __init__(self, allows_rewind):
        self.allows_rewind, self.rows, self.rewinds, self.ids = allows_rewind, [], [], set()
        self.artifacts, self.uploads = [], []
        self.fault = lambda path, request: None
        """Gives the status with which to turn a request down, if any."""

    def answer(self, path, request):
        if path.endswith("file_stream"):
            history = request.get("files", {}).get("wandb-history.jsonl", {})
            self.rows += map(json.loads, history.get("content", []))
            return {}
        query, given = request["query"], request.get("variables") or {}
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            self.ids.add(given.get("name"))
            bucket = {"id": "r", "name": given.get("name"), "displayName": "run", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.rows)}}}}
        if "rewindRun" in query:
            if not self.allows_rewind:
                return {"errors": [{"message": "rewind is not enabled"}]}
            self.rewinds.append(given["metricValue"])
            self.rows = [row for row in self.rows if row["_step"] <= given["metricValue"]]
            run = {
                "id": "r",
                "name": given["runName"],
                "project": project,
                "historyLineCount": len(self.rows),
            }
            return {"data": {"rewindRun": {"rewoundRun": run | {"config": "{}"}}}}
        if "RunResumeStatus" in query:
            bucket = {
                "id": "r",
                "name": given["name"],
                "historyLineCount": len(self.rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"data": {"model": project | {"bucket": bucket if self.rows else None}}}
        if "query ArtifactType(" in query:
            return {"data": {"project": None}}
        if "createArtifact(" in query:  # As for contents that it has already, which ends the exchange.
            self.artifacts.append((given.get("input") or given)["artifactCollectionName"])
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": {"id": "a"}}}
            return {"data": {"createArtifact": {"artifact": artifact}}}
        if "query ArtifactByID" in query:
            return {"data": {"artifact": _ARTIFACT}}
        if "createRunFiles" in query:
            self.uploads += given["files"]
            return {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
        return {"data": {"viewer": {"id": "u", "entity": "team", "username": "user", "flags": "{}"}}}


@contextmanager
def serving(monkeypatch, *, allows_rewind=True):
    service = Service(allows_rewind)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            is_known = self.path.endswith(("graphql", "file_stream"))
            request = json.loads(body) if is_known else {}
            status = service.fault(self.path, request) or 200
            reply = json.dumps(
                service.answer(self.path, request) if is_known and status == 200 else {}
            ).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.delenv("WANDB_MODE")
        try:
            yield service
        finally:
            server.shutdown()
