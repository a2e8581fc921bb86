"""Just enough of W&B's service, on loopback, for the real SDK to log to it online."""

import gzip
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ARTIFACT = {
    "__typename": "Artifact",
    "id": "a",
    "artifactSequence": {
        "__typename": "ArtifactSequence",
        "name": "file",
        "project": {"id": "p", "internalId": "p", "name": "project", "entity": {"name": "team"}}
        | {"entityName": "team"},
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


@dataclass
class Run:
    rows: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    sweep: str | None = None
    project: str | None = None
    exit_codes: list = field(default_factory=list)
    """One for each writer that has finished it."""


class Service:
    def __init__(self, allows_rewind):
        self.allows_rewind, self.runs, self.rewinds, self.ids = allows_rewind, defaultdict(Run), [], set()
        self.artifacts, self.uploads, self.used = [], [], []
        self.trials, self.sweep_config = [], {}
        """For each agent to come, its trials' values by their ids."""
        self.stopped, self.deleted = set(), {}
        """The ids of runs whose Stop was pressed, and of deleted runs, each with the status that says so."""
        self.fault = lambda path, request: None
        """Gives the status with which to turn a request down, if any."""

    @property
    def rows(self):
        return [row for run in list(self.runs.values()) for row in run.rows]

    def answer_agent(self, query, given):
        if "upsertSweep" in query:
            project = {"id": "p", "name": "swept", "entity": {"id": "e", "name": "team"}}
            sweep = {"name": "sweep1", "project": project}
            return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}
        if "SweepWithRuns" in query:
            return {"project": {"sweep": {"config": json.dumps(self.sweep_config), "runs": {"edges": []}}}}
        if "createAgent" in query:
            self.agents_trials = self.trials.pop(0)
            return {"createAgent": {"agent": {"id": f"agent{len(self.trials)}"}}}
        if "agentHeartbeat" in query:
            commands = []
            is_idle = given["id"] == f"agent{len(self.trials)}" and not json.loads(given["runState"])
            if is_idle and self.agents_trials:
                values = self.agents_trials.pop(name := next(iter(self.agents_trials)))
                arguments = {key: {"value": value} for key, value in values.items()}
                commands.append({"type": "run", "run_id": name, "program": "", "args": arguments})
            return {"agentHeartbeat": {"agent": {"id": given["id"]}, "commands": json.dumps(commands)}}

    def answer(self, path, request):
        if path.endswith("file_stream"):
            run, files = self.runs[path.split("/")[-2]], request.get("files", {})
            run.rows += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
            for summary in files.get("wandb-summary.json", {}).get("content", []):
                run.summary = json.loads(summary)
            if request.get("complete"):
                run.exit_codes.append(request.get("exitcode", 0))
            return {"stopped": path.split("/")[-2] in self.stopped}
        query, given = request["query"], request.get("variables") or {}
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
        if data := self.answer_agent(query, given):
            return {"data": data}
        if "RunStoppedStatus" in query:
            return {"data": {"project": {"run": {"stopped": given["runId"] in self.stopped}}}}
        if "upsertBucket" in query:
            self.ids.add(given.get("name"))
            run = self.runs[given.get("name")]
            run.sweep, run.project = given.get("sweep") or run.sweep, run.project or given.get("project")
            config = json.loads(given.get("config") or "{}")
            run.config |= {key: entry["value"] for key, entry in config.items() if key != "_wandb"}
            bucket = {"id": "r", "name": given.get("name"), "displayName": "brisk-owl-1", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.rows)}}}}
        if "rewindRun" in query:
            if not self.allows_rewind:
                return {"errors": [{"message": "rewind is not enabled"}]}
            self.rewinds.append(given["metricValue"])
            rows = self.runs[given["runName"]].rows
            rows[:] = [row for row in rows if row["_step"] <= given["metricValue"]]
            # W&B works the summary out again, and the SDK resumes from its `_step`.
            self.runs[given["runName"]].summary = {key: value for row in rows for key, value in row.items()}
            run = {
                "id": "r",
                "name": given["runName"],
                "project": project,
                "historyLineCount": len(rows),
            }
            return {"data": {"rewindRun": {"rewoundRun": run | {"config": "{}"}}}}
        if "RunResumeStatus" in query:
            rows = self.runs[given["name"]].rows
            bucket = {
                "id": "r",
                "name": given["name"],
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
                "eventsTail": "[]",
                "summaryMetrics": json.dumps(self.runs[given["name"]].summary),
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"data": {"model": project | {"bucket": bucket if rows else None}}}
        if "__type(" in query:  # An older SDK asks what the service can do.
            return {
                "data": {
                    alias: {"fields": [], "inputFields": []} for alias in re.findall(r"(\w+): *__type", query)
                }
            }
        if "query ArtifactType(" in query:
            return {"data": {"project": None}}
        if "createArtifact(" in query:  # As for contents that it has already, which ends the exchange.
            self.artifacts.append((given.get("input") or given)["artifactCollectionName"])
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": {"id": "a"}}}
            return {"data": {"createArtifact": {"artifact": artifact}}}
        if "query ArtifactByID" in query:
            return {"data": {"artifact": _ARTIFACT}}
        if "query ArtifactMembershipByName" in query:
            member = {name: _ARTIFACT[name] for name in ("id", "versionIndex", "createdAt", "aliases")}
            member |= {"__typename": "ArtifactCollectionMembership", "artifact": _ARTIFACT}
            member["artifactCollection"] = _ARTIFACT["artifactSequence"]
            return {"data": {"project": {"artifactCollectionMembership": member}}}
        if "useArtifact(" in query:
            self.used.append((given.get("input") or given)["runName"])
            return {"data": {"useArtifact": {"artifact": _ARTIFACT}}}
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
            name = (request.get("variables") or {}).get("name")
            if name in service.deleted and "upsertBucket" in request["query"]:
                message = f"run {name} was previously created and deleted; try a new run name"
                status, answer = service.deleted[name], {"errors": [{"message": message}]}
            else:
                answer = service.answer(self.path, request) if is_known and status == 200 else {}
            reply = json.dumps(answer).encode()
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
