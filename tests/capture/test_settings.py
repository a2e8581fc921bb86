"""Hparams from any object, and the secrets in them."""

import argparse
import dataclasses
import datetime
import logging
import types
import uuid
from collections.abc import Mapping
from functools import cached_property, partial
from typing import NamedTuple

import attrs
import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf

import busylog
from busylog import Bus, Config, EventError, HParams, Table, load_config
from busylog.subscribers import Jsonl, TensorBoard
from busylog.testing import Recorder

KEY = "sk-s3cr3t"


def logged(values):
    with Bus(None, [recorder := Recorder()]) as bus:
        bus.emit(HParams(values))
    return recorder.events[0].values


class Pydantic(pydantic.BaseModel, extra="allow"):
    lr: float = 0.1


@attrs.define
class Attrs:
    lr: float = 0.1
    api_key: str = KEY


@dataclasses.dataclass
class Dataclass:
    lr: float = 0.1
    api_key: str = KEY


class Tuple(NamedTuple):
    lr: float = 0.1
    api_key: str = KEY


class Plain:
    def __init__(self, **values):
        vars(self).update(values)


class Slots:
    __slots__ = ("_lr", "api_key", "unset")

    def __init__(self):
        self._lr, self.api_key = 0.1, KEY

    lr = property(lambda self: self._lr)


class Constants:
    lr, api_key = 0.1, KEY

    def describe(self):
        pass


class SaysItself:
    def __iter__(self):
        return iter(self.to_dict())

    def to_dict(self):
        return {"lr": 0.1, "api_key": KEY}


class LikeADict:
    keys = items = lambda self: ["lr", "api_key"]

    def __getitem__(self, name):
        return getattr(Constants, name)


HOLDERS = [
    Pydantic(api_key=KEY),
    Attrs(),
    Dataclass(),
    Tuple(),
    Plain(lr=0.1, api_key=KEY, _cache=1),
    Slots(),
    Constants,
    Constants(),
    SaysItself(),
    LikeADict(),
    argparse.Namespace(lr=0.1, api_key=KEY),
]


@pytest.mark.parametrize("holder", HOLDERS, ids=lambda holder: type(holder).__name__)
def test_any_holder_gives_its_fields_at_any_depth(holder):
    fields = {"lr": 0.1, "api_key": "***"}
    assert logged(holder) == fields
    assert logged({"cfg": [Plain(inner=holder)]}) == {"cfg": [{"inner": fields}]}


def never_run(self):
    pytest.fail("a property was run")


@pytest.mark.parametrize("holder", HOLDERS, ids=lambda holder: type(holder).__name__)
def test_a_computed_property_is_named_and_not_run(holder):
    base = holder if isinstance(holder, type) else type(holder)

    class Derived(base):
        decay = property(never_run)
        loader = cached_property(never_run)

    fields = {"lr": 0.1, "api_key": KEY} if base in (Pydantic, Plain, argparse.Namespace) else {}
    given = Derived if holder is base else Derived(**fields)
    assert logged(given) == {"lr": 0.1, "api_key": "***", "decay": "<property>", "loader": "<property>"}


def test_a_property_gives_what_is_stored_for_it():
    class Computed:
        lr = property(never_run)

    @dataclasses.dataclass
    class Stored(Computed):
        steps = cached_property(lambda self: 5)

    stored = Stored()
    stored._lr = 0.1
    assert logged(Computed()) == {"lr": "<property>"}
    assert (stored.steps, logged(stored)) == (5, {"lr": 0.1, "steps": 5})


def test_a_librarys_properties_are_left_out(tmp_path):
    transformers = pytest.importorskip("transformers")

    @dataclasses.dataclass
    class Arguments(transformers.TrainingArguments):
        lr = property(never_run)

    class Model(transformers.BertConfig):
        lr = property(never_run)

    class Computed(pydantic.BaseModel):
        lr = pydantic.computed_field(property(never_run), return_type=float)

    def placeholders(holder):
        return [name for name, value in logged(holder).items() if value == "<property>"]

    theirs = [
        transformers.TrainingArguments(tmp_path),
        transformers.BertConfig(),
        transformers.GenerationConfig(),
    ]
    theirs += [Pydantic(), OmegaConf.create({"a": 1}), OmegaConf.structured(Dataclass), Config(a=1)]
    assert list(map(placeholders, theirs)) == [[]] * len(theirs)
    assert list(map(placeholders, [Arguments(tmp_path), Model(), Computed()])) == [["lr"]] * 3


def test_a_tables_rows_get_no_column_for_a_property():
    class Row(Tuple):
        decay = property(never_run)

    with Bus(None, [recorder := Recorder()]) as bus:
        bus.emit(Table("rows", [Row()]))
    assert recorder.events[0].columns == ["lr", "api_key"]


def test_a_module_gives_what_it_assigns():
    module = types.ModuleType("settings")
    exec("import os\nfrom pathlib import Path\nlr = 0.1\nkind = int\ndef main(): pass", vars(module))
    assert logged(module) == {"lr": 0.1, "kind": "builtins.int"}


def test_what_is_called_keeps_its_name():
    class Crop(Plain):
        def __call__(self, api_key, size):
            pass

    found = logged({"opt": partial(torch.optim.SGD, lr=0.1), "crop": partial(Crop(pad=4), KEY, size=8)})
    assert found["opt"] == {"func": "torch.optim.sgd.SGD", "lr": 0.1}
    assert found["crop"].pop("func")["class"].endswith(".Crop")
    assert found["crop"] == {"api_key": "***", "size": 8}


def test_what_is_not_settings_is_a_short_description():
    class Rows(torch.utils.data.Dataset):
        rows = range(5)

    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(20)))
    with open(__file__) as file:
        things = {"model": model, "rows": Rows(), "log": logging.getLogger("mine"), "file": file}
        found = logged(things | {"loader": torch.utils.data.DataLoader([1])})
    assert {type(text) for text in found.values()} == {str}
    assert (found["model"][:24], len(found["model"])) == ("Sequential( (0): Linear(", 200)
    assert found["rows"].endswith(".Rows object>") and "mine" in found["log"] and __file__ in found["file"]
    with pytest.raises(EventError, match="not Sequential"):
        logged(model)


def test_one_value_is_not_taken_apart():
    values = [uuid.UUID(int=1), datetime.date(2024, 1, 2), torch.device("cpu"), np.dtype("f4"), range(3)]
    values += [pydantic.AnyUrl("http://host/a"), np.datetime64("2024-01-02", "ns"), datetime.timedelta(1)]
    assert logged({"values": values}) == {"values": list(map(str, values))}


def test_a_bad_value_costs_only_itself():
    def fail(*_):
        raise RuntimeError(KEY)

    class Field(Dataclass):
        api_key, to_dict = property(lambda _: None, lambda *_: None), fail
        lr = property(fail, lambda *_: None)

    class Half(Mapping):
        __iter__, __len__ = lambda _: iter("ab"), lambda _: 2

        def __getitem__(self, key):
            return 1 if key == "a" else fail()

    class Mute:
        __repr__ = fail

    bad = "<unreadable: RuntimeError>"
    assert logged({"field": Field(), "half": Half(), "mute": Mute(), "lr": 0.1}) == {
        "field": {"lr": bad, "api_key": None},
        "half": {"a": 1, "b": bad},
        "mute": bad,
        "lr": 0.1,
    }


def test_cycles_and_huge_graphs_are_bounded(warned):
    ring, shared = Plain(lr=0.1), {"a": 1}
    ring.child = Plain(parent=ring)
    assert logged({"ring": ring, "twice": [shared, shared]}) == {
        "ring": {"lr": 0.1, "child": {"parent": "the Plain that holds this"}},
        "twice": [shared, shared],
    }
    assert warned() == []
    chain = None
    for _ in range(2000):
        chain = Plain(next=chain)
    found = logged({"data": {"files": [0] * 10**6, "batch": 8}, "chain": chain})
    assert found["data"] == {"files": "list of 1,000,000 values", "batch": 8}
    assert str(found["chain"]).count("next") == 31
    assert ["'data/files' is past the limit" in text for text in warned()] == [True]


def test_a_graph_that_is_too_wide_leaves_room_for_the_rest():
    from busylog.capture.plain import PlainCopier

    wide = [0]
    for _ in range(20):
        wide = [wide] * 10
    found = PlainCopier(limit=500).mapping({"wide": wide, "after": {"model": {"depth": 2}}})
    assert (found["after"], len(str(found)) < 20_000) == ({"model": {"depth": 2}}, True)


def test_an_interpolation_that_fails_is_kept_as_typed(run_dir):
    typed = {"out": "${hydra:runtime.output_dir}", "lr": 0.1, "a": {"b": ["${lr}", "${no}"], "c": "${a}"}}
    with Bus(run_dir, [], strict=True) as bus:
        bus.emit(HParams(OmegaConf.create(typed)))
    expected = typed | {"a": {"b": [0.1, "${no}"], "c": "${a}"}}
    assert busylog.read(run_dir).hparams == load_config(run_dir / "config.yaml") == expected
    assert logged({"cfg": OmegaConf.create(typed)}) == {"cfg": expected}


class Client:
    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return self.text

    def close(self):
        pass


WRAPPED = [
    (pydantic.SecretStr(KEY), "***"),
    ({"api_key": Plain(value=KEY)}, {"api_key": {"value": "***"}}),
    ({"api_keys": {"openai": KEY}}, {"api_keys": {"openai": "***"}}),
    (
        {"clientSecret": KEY.encode(), "password": 1234, "token": KEY},
        dict.fromkeys(["clientSecret", "password", "token"], "***"),
    ),
    ([("Authorization", f"Bearer {KEY}"), ("lr", "1")], [["Authorization", "***"], ["lr", "1"]]),
    ([{"name": "HF_TOKEN", "value": KEY}], [{"name": "HF_TOKEN", "value": "***"}]),
    (["a.py", "--api-key", KEY, f"db.password={KEY}"], ["a.py", "--api-key", "***", "db.password=***"]),
    (f"a.py --hf_token {KEY} --lr 1", "a.py --hf_token *** --lr 1"),
    (Client(f"Client(api_key='{KEY} 2', n=1)"), "Client(api_key='***', n=1)"),
    (Client(f"C([('password', '{KEY}')], token={KEY})"), "C([('password', '***')], token=***)"),
    (Client(f"C(secret=Hidden('{KEY}'), api_keys=['a', '{KEY}'])"), "C(secret=***, api_keys=***)"),
    (Client(f"C(password='{KEY * 50}')"), "C(password='***')"),
    (f'{{"api_key": "a\\"{KEY}", "n": 1}}', '{"api_key": "***", "n": 1}'),
    (f"Authorization: Bearer {KEY}", "Authorization: ***"),
    ({f"db://me:{KEY}@host?token={KEY}&n=1": 1}, {"db://me:***@host?token=***&n=1": 1}),
    ({"api_key": KEY * 2, "url": f"http://host/{KEY * 2}"}, {"api_key": "***", "url": "http://host/***"}),
]


def test_a_secret_is_masked_however_it_is_wrapped_and_wherever_it_goes(run_dir):
    with Bus(run_dir, [TensorBoard(), Jsonl()], strict=True) as bus:
        bus.emit(HParams(Config(wrapped=[given for given, _ in WRAPPED], holders=HOLDERS)))
    for found in (busylog.read(run_dir).hparams, load_config(run_dir / "config.yaml").to_dict()):
        assert found["wrapped"] == [shown for _, shown in WRAPPED]
        assert found["holders"] == [{"lr": 0.1, "api_key": "***"}] * len(HOLDERS)
    assert [path for path in run_dir.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []


def test_what_only_looks_like_a_secret_is_kept():
    values = {
        "pad_token": "<pad>",
        "token": {"kind": "bpe", "size": 5},
        "n_secrets": 3,
        "use_auth_token": True,
        "api_key": None,
        "credentials_file": "a.json",
        "prompt": "Here is the secret: be kind. Next token: a",
        "tokenizer": "Tokenizer(eos_token='</s>', api_key=None, max_tokens=5)",
        "columns": ["user", "password", "age"],
    }
    assert logged(values) == values
