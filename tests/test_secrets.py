"""One rule masks secrets in hparams, commands, diffs, tracebacks and lines. Every secret here is made up."""

import json
import logging
import pickle
import random
import subprocess
import sys
import time

import pytest
from support import scripts, wandb_server
from support.waiting import wait_until

import busylog
from busylog import Alert, Bus, HParams, Log, Progress, Subscriber, Table, Text
from busylog._base import masking
from busylog._base.failures import Failure
from busylog._base.masking import masked, masked_diff, masked_text
from busylog.runtime import surroundings
from busylog.subscribers import Console, Jsonl, Webhook

SECRET = "m4deup"
"""Too short and plain to be found by anything but its name."""
LONG = "m4deup0123456789abcdefghijklmnopqrst"


@pytest.fixture(autouse=True)
def knowing_nothing(monkeypatch):
    for name, value in {"_known": set(), "_added": set(), "_last_seen": ()}.items():
        monkeypatch.setattr(masking, name, value)


@pytest.fixture
def outside_any_repository():
    pass


def git(folder, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout.decode().strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "train.py"), raising=False)
    (tmp_path / "train.py").write_text("lr = 1\n")
    git(tmp_path, "init"), git(tmp_path, "add", "."), git(tmp_path, "commit", "-m", "first")
    return tmp_path


def recorded(run_dir):
    with Bus(run_dir, []) as bus:
        bus.flush()
        wait_until(lambda: busylog.read(run_dir).attempts[-1].changes)
    return busylog.read(run_dir).attempts[-1]


def leaks(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def diff_of(name, text):
    added = "".join(f"+{line}\n" for line in text.split("\n"))
    return f"diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}\n@@ -0,0 +1 @@\n{added}".encode()


# "§" stands for the secret.
NAMED = [
    "api_key=§",
    "İİ connecting with api_key=§ to the host",
    "train.py hub.token=§ lr=1",
    "train.py --model.token § --lr 1",
    "train.py --token=§",
    "export OPENAI_KEY=§",
    "  github_token: §",
    "  token: §",
    "aws_secret_access_key = §",
    "X-Api-Key: §",
    "can't log in with password='§'",
    "https://me:§@example.invalid/a?token=§&n=1",
    r'"hf_token = \"§\"\n",',
]
IN_CODE = [
    'hf_token = "§"',
    'hf_token: str | None = "§"',
    'api_key = (\n    "§"\n)',
    'password = """§"""',
    "login(token='§', retries=3)",
    'os.environ["WANDB_API_KEY"] = "§"',
    'os.environ.get("HF_TOKEN", "§")',
    'parser.add_argument("--hf-token", default="§")',
    'run(["upload", "--token", "§"])',
    'os.system("HF_TOKEN=§ upload --password §")',
    '{"wandbToken": "§", "n": 1}',
    "secret = §",
    "# password=§",
]
CODE = [
    "token = tokens[i]",
    "next_token = logits.argmax()",
    'api_key = os.environ["K"]',
    'api_key = os.getenv("OPENAI_API_KEY")',
    "self.token = args.token",
    "Client(api_key=api_key, token=args.hf_token, password=None)",
    "def connect(api_key: str, token: Optional[str] = None):",
    'if token == "a" or password != "b":',
    'password = getpass("Password: ")',
    'print("token=" + token, "done")',
    'headers = {"Authorization": f"Bearer {token}"}',
    'url = f"https://{user}:{password}@host?token={token}"',
    'parser.add_argument("--token", "-t", help="the token to use")',
    'eos_token = "</s>"; token = "[CLS]"; api_key = ""',
    'sorted(rows, key=len); sort_key = "length"',
    'text.startswith("-----BEGIN PRIVATE KEY-----")',
    "hf_hub_download(name); hf_quantizer_for_the_language_model = 1",
]
PROSE = [
    "52,000 tokens/s, max_tokens=512, pad_token=<pad>, token=17, time per token: 12.5ms",
    "Next token: the. The secret: be kind. Your password is wrong",
    "Invalid password: please try again",
    "task-0123456789abcdefghijklmn and sk-learn-is-a-library-for-learning",
    "cache_key=0123456789abcdef0123 at http://localhost:8000/a@b",
    "api_key: ${oc.env:KEY}, and HF_TOKEN=$HF_TOKEN",
]


@pytest.mark.parametrize("form", NAMED + IN_CODE)
def test_a_named_secret_is_masked_alike_in_text_and_in_data(form):
    text, shown = form.replace("§", SECRET), form.replace("§", "***")
    assert masked_text(text) == masked(text) == masked_text(shown) == shown
    assert masked_diff(diff_of("notes.txt", text)).endswith(diff_of("notes.txt", shown))


@pytest.mark.parametrize("form", [form for form in IN_CODE if form != "secret = §"])
def test_a_literal_in_source_is_masked(form):
    given, shown = (diff_of("a.py", form.replace("§", each)) for each in (SECRET, "***"))
    assert masked_diff(given).endswith(shown)


@pytest.mark.parametrize("text", CODE + PROSE)
def test_ordinary_code_and_prose_stay(text):
    assert masked_text(text) == text
    assert masked_diff(diff := diff_of("a.py", text)) == diff


def test_in_source_a_bare_word_is_a_variable():
    code = 'login(token=mine, password=pw2)\napi_keys = [first, second]\nbody = {"token": word}'
    assert masked_diff(diff := diff_of("a.py", code)) == diff


def test_a_value_over_many_lines_leaves_a_diff_its_lines():
    key = f"-----BEGIN RSA PRIVATE KEY-----\n{LONG}\n{SECRET}=\n-----END RSA PRIVATE KEY-----"
    for name, text in [
        ("id_rsa", key),
        ("id_rsa", key.rpartition("\n")[0]),
        ("a.json", json.dumps({"pem": key})),
        ("a.py", f'API_KEYS = [\n    "{SECRET}",\n    "{SECRET}",\n]'),
        ("a.py", f'credentials = {{\n    "me": "{SECRET}",\n}}'),
    ]:
        given = diff_of(name, text)
        shown = masked_diff(given).split(b"\n")[1:]
        assert [line[:1] for line in shown] == [line[:1] for line in given.split(b"\n")]
        assert SECRET.encode() not in b"".join(shown), text


def test_a_well_known_shape_needs_no_name():
    starts = ["hf_", "ghp_", "github_pat_", "glpat-", "sk-", "sk-proj-", "sk-ant-api03-", "xoxb-"]
    for secret in [*(start + LONG for start in starts), "AKIA" + "MADEUP00" * 2, f"eyJ{LONG}.eyJ{LONG}.a"]:
        assert masked_text(f"refused {secret}, again") == "refused ***, again"
    assert masked_text(f"sent Bearer {LONG}") == "sent Bearer ***"


def test_which_hparams_are_secrets():
    names = ["wandb_token", "github_token", "openai_key", "OpenAIKey", "hub.token", "hub/token", "db_pass"]
    assert masked(dict.fromkeys(names, SECRET)) == dict.fromkeys(names, "***")
    names = ["eos_token", "pad_token", "image_token", "sort_key", "max_tokens", "tokenizer", "key", "monkey"]
    assert masked(kept := dict.fromkeys(names, SECRET) | {"cache_key": LONG}) == kept
    odd = ['{"a":"b"}', "<Secret value=a>", "{x7!kq", "$2b$12$a", "${oc.env:KEY,a}"]
    assert masked({"password": odd}) == {"password": ["***"] * len(odd)}
    assert masked({"acme_token": LONG, "acme_key": LONG[::-1]}) == {"acme_token": "***", "acme_key": "***"}


def test_the_command(run_dir, repository, monkeypatch):
    command = ["python", "hub.token=§", "--model.token", "§", "--eos_token", "end", "--password=§", "a"]
    monkeypatch.setattr(sys, "orig_argv", [each.replace("§", SECRET) for each in command])
    assert masked([f"+db.password=a,(b) &{SECRET}", "hub.token=null"]) == [
        "+db.password=***",
        "hub.token=null",
    ]
    assert recorded(run_dir).command == [each.replace("§", "***") for each in command]


def test_every_kind_of_line(run_dir, capfd, warned):
    class Failing(Subscriber):
        def open(self, run):
            run.warn(line)

        def write(self, events):
            pass

        def close(self, status):
            raise ValueError(line)

    line = f"api_key={SECRET}"
    bus = Bus(run_dir, [Console(), Jsonl(), Failing()])
    bus.capture_logging("mine")
    logging.getLogger("mine").warning("with %s", line)
    bus.emit(Log(line))
    bus.emit(Alert(line, line))
    bus.emit(Progress(line, 1, 1, suffix=line, values={"note": line, "password": SECRET}))
    (tracker := bus.tracker()).update({"loss": 1})
    tracker.emit(1, note=line)
    report = bus.close()
    assert leaks(run_dir) == [] and (run_dir / "log.txt").read_text().count("api_key=***") >= 6
    for said in (str(report), str(warned()), str(capfd.readouterr())):
        assert "api_key=***" in said and SECRET not in said


def test_a_secret_from_elsewhere_is_masked_when_it_turns_up_bare(run_dir, monkeypatch):
    with Bus(run_dir, []) as bus:
        bus.emit(Log("before"))
        monkeypatch.setenv("GITHUB_TOKEN", f"{SECRET}-variable")
        monkeypatch.setenv("DATABASE_URL", f"db://me:{SECRET}-url@host")
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", __file__)
        monkeypatch.setattr(sys, "argv", ["a.py", f"hub.token={SECRET}-command"])
        bus.emit(HParams({"openai_key": f"{SECRET}-hparam", "password": "loss"}))
        bus.emit(Log(" ".join(f"{SECRET}-{each}" for each in ("variable", "url", "command", "hparam"))))
        bus.emit(Log(f"loss {__file__}"))
    lines = [event.message for event in busylog.read(run_dir).events() if isinstance(event, Log)]
    assert lines == ["before", "*** *** *** ***", f"loss {__file__}"]


def test_a_failure_from_a_child_is_masked_with_what_the_trainer_knows():
    sent = pickle.dumps(Failure.of(ConnectionError(f"refused {LONG}")))
    masked({"api_key": LONG})
    assert pickle.loads(sent) == Failure("ConnectionError", "ConnectionError: refused ***", is_outage=True)


def test_samples_and_tables_stay_as_given(run_dir):
    Webhook(url := "http://127.0.0.1/made-up")
    sample = f"api_key={LONG} hf_{LONG}"
    with Bus(run_dir, []) as bus:
        bus.emit(HParams({"api_key": LONG}))
        bus.emit(Text("sample", f"{sample} {url}"))
        bus.emit(Table("rows", [{"password": sample}]))
    text, table = [event for event in busylog.read(run_dir).events() if isinstance(event, Text | Table)]
    assert text.data == f"{sample} ***" and sample in str(table.data)


def test_a_masked_diff_says_so(run_dir, repository):
    (repository / "train.py").write_bytes(f'lr = 1\nhf_token = "{SECRET}"\n'.encode() + b"# \xff\r\n")
    attempt = recorded(run_dir)
    assert attempt.changes == "masked" and leaks(run_dir) == []
    assert attempt.diff.read_bytes().startswith(b"# busylog masked secrets")
    assert "changes with secrets masked" in scripts.command("show", run_dir).stdout
    git(repository, "checkout", "."), git(repository, "apply", attempt.diff)
    assert (repository / "train.py").read_bytes() == b'lr = 1\nhf_token = "***"\n# \xff\r\n'


def test_a_diff_is_in_no_file_while_it_waits_to_be_masked(run_dir, repository, monkeypatch):
    def looking(diff):
        seen.append(leaks(run_dir))
        return masked_diff(diff)

    seen = []
    monkeypatch.setattr(masking, "masked_diff", looking)
    (repository / "train.py").write_text(f'hf_token = "{SECRET}"\n')
    assert recorded(run_dir).changes == "masked" and seen == [[]]


def test_a_binary_file_is_left_out_only_if_it_holds_a_secret(run_dir, repository):
    (repository / "weights.bin").write_bytes(b"\0" + random.Random(0).randbytes(50_000))
    git(repository, "add", "weights.bin")
    assert recorded(run_dir).changes == "saved"
    (repository / "weights.bin").write_bytes(f"\0 api_key={SECRET}".encode())
    attempt = recorded(run_dir)
    assert attempt.changes == "masked" and attempt.diff.read_text().endswith("GIT binary patch\n***\n")


HARD = [
    "a",
    " ",
    "key=",
    "token ",
    "key=[",
    'key="',
    "token: ",
    "token={'",
    "--token ",
    "://",
    "://a:",
    "eyJ",
]
HARD += ["sk-", "Bearer ", "-----BEGIN PRIVATE KEY-----", "password=f(", "\\", "api_key=<", "a1", "\n"]


@pytest.mark.parametrize("piece", HARD)
def test_time_grows_only_with_length(piece):
    def seconds(size):
        text, began = piece * (size // len(piece)), time.thread_time()
        masked_text(text), masked({"key": text, text: 1}), masked_diff(diff_of("a.py", f"token={text}"))
        return time.thread_time() - began

    assert seconds(50_000) < 30 * seconds(5_000) + 0.05


def test_the_longest_diff_is_masked_well_before_a_close_gives_up_on_it():
    lines = "\n".join([*CODE, *["    loss = model(batch).mean()  # One step."] * 200, ""])
    diff = diff_of("a.py", lines * (surroundings.LONGEST_DIFF_BYTES // len(lines)))
    began = time.thread_time()
    assert masked_diff(diff) == diff and time.thread_time() - began < 0.5


SERVICES = """
    offline, beside = WandB(mode="offline", save_code=True), WandB(mode="offline", id="beside")
    from importlib.metadata import version
    from packaging.version import Version
    beside.process = Version(version("wandb")) < Version("0.19.10")  # Those can't run beside another run.
    arguments = list(sys.argv)
    with Bus(run_dir, [WandB(), offline, beside], strict=True) as bus:
        bus.emit(HParams({"wandb_token": sys.argv[-1]}))
        bus.emit(Alert("refused", f"api_key={sys.argv[-1]}"))
    assert sys.argv == arguments
"""


def test_what_the_sdk_of_wandb_gathers_by_itself(run_dir, repository, monkeypatch):
    (repository / "train.py").write_text(f'hf_token = "{SECRET}"\n')
    git(repository, "remote", "add", "origin", f"https://{SECRET}:{SECRET}@example.invalid/a.git")
    requests = []
    with wandb_server.serving(monkeypatch) as service:
        service.fault = lambda path, request: requests.append(request)
        scripts.run(SERVICES, run_dir, "--lr", "0.125", "--model.token", SECRET)
    sent = json.dumps(requests)
    assert leaks(run_dir) == [] and SECRET not in sent
    assert git(repository, "rev-parse", "HEAD") in sent and "https://example.invalid/a.git" in sent
    records = [*run_dir.glob("wandb/run-*/*.wandb"), *run_dir.glob("wandb/run-*/files/wandb-metadata.json")]
    assert any(b"--model.token" in path.read_bytes() for path in records)
    (patch,) = run_dir.glob("wandb/offline-run-*/files/diff.patch")
    assert '+hf_token = "***"' in patch.read_text()


PUSHING = """
    import huggingface_hub, torch, transformers.trainer
    from busylog.integrations.transformers import BusCallback
    from huggingface_hub.utils import filter_repo_objects

    def upload_folder(self, *, folder_path, ignore_patterns, **others):
        files = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*")]
        for name in filter_repo_objects(files, ignore_patterns=ignore_patterns):
            say(f"sent {name}")

    huggingface_hub.HfApi.upload_folder = upload_folder
    transformers.trainer.upload_folder = lambda **options: upload_folder(None, **options)  # Before version 5.

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    def trainer(steps, callback):
        arguments = transformers.TrainingArguments(
            str(run_dir), max_steps=steps, save_steps=2, logging_steps=1, report_to=[], disable_tqdm=True
        )
        data = [{"x": torch.ones(1)}] * 8
        return transformers.Trainer(Model(1, 1), arguments, None, data, callbacks=[callback])

    for steps in (1, 2):  # Where the last release put its runs.
        trainer(steps, old := BusCallback(run_dir / "busylog", if_exists="new")).train()
        old.bus.close()
    (resumed := trainer(4, BusCallback())).train(str(run_dir / "checkpoint-2"))
    resumed.hub_model_id, resumed.push_in_progress = "made/up", None
    resumed.create_model_card = lambda **options: None
    resumed.push_to_hub()
"""


def test_the_trainer_uploads_no_run_and_continues_one_of_the_last_release(run_dir):
    sent = [line for line in scripts.run(PUSHING, run_dir).stdout.splitlines() if line.startswith("sent ")]
    assert "sent model.safetensors" in sent and not any("busylog" in line for line in sent)
    steps = {
        folder.name: [step for step, _ in busylog.read(folder).scalars("train/loss")]
        for folder in run_dir.glob("*busylog*")
    }
    assert steps == {"_busylog": [1], "_busylog-2": [1, 2, 3, 4]}
    assert "_busylog-2" in scripts.command("ls", run_dir).stdout
