import copy
import datetime
import enum
import pickle
import threading
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import pytest
import yaml
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from support.backends import csv_rows, wandb_run

import busylog
from busylog import Bus, Config, ConfigError, HParams, Metrics, load_config
from busylog.config import yaml_text
from busylog.runtime.media_writer import MediaWriter
from busylog.subscribers.wandb import INIT_OPTIONS


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "c.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(tmp_path / "c.yaml", **options)

    return load


def test_access(load):
    config = load("model: {layers: [{size: 1}, {size: 2}], empty: []}\nitems: 3\na.b: 4\nweights: {0: 5}")
    assert (
        config.model.layers[1].size
        == config["model"]["layers"][1]["size"]
        == config["model.layers.1.size"]
        == 2
    )
    assert (config["items"], config["a.b"], config.get("weights.0"), config.get("model.layers.9.x", 7)) == (
        3,
        4,
        5,
        7,
    )
    assert (hasattr(config, "nothing"), "model.empty" in config, "model.no.x" in config) == (
        False,
        True,
        False,
    )
    assert dict(**config.model.layers[0]) == {"size": 1}
    for other in (copy.deepcopy(config), pickle.loads(pickle.dumps(config)), load(config.to_yaml())):
        assert other.to_dict() == config.to_dict()
        other.model.layers[0].size = 9
    config.set("new.deep.key", {"x": 1})
    config.model.depth = 2
    assert (config.new.deep.key.x, config["model.depth"], config.model.layers[0].size) == (1, 2, 1)
    assert str(Config(a={"b": [1, 2], "c": [{"d": 1e-4}]})) == "a:\n  b: [1, 2]\n  c:\n    - d: 0.0001"


def test_the_file_merges_over_defaults_and_overrides_come_last(load):
    defaults = {"a": {"x": 1, "y": 2}, "list": [1, 2], "kept": {"z": 1}, "cleared": {"z": 1}}
    overrides = ["a.x=1e-3", "--list.0=[true]", "new.name=a=b", "blank=", "a={w: null}"]
    config = load(
        "a: {y: 3}\nlist: [3]\nkept:\n  # z: 2\ncleared: null\nnone:", defaults=defaults, overrides=overrides
    )
    assert config.to_dict() == {
        "a": {"x": 0.001, "y": 3, "w": None},
        "list": [[True]],
        "kept": {"z": 1},
        "cleared": None,
        "none": None,
        "new": {"name": "a=b"},
        "blank": "",
    }
    assert defaults["a"] == {"x": 1, "y": 2}
    for empty in ("", "# nothing\n", "---\n"):
        assert load(empty, defaults=defaults) == load_config(None, defaults=defaults) == defaults


def test_share(load):
    options = {"share": {"common": ["gen", "dis"]}, "defaults": {"gen": {"n": 1}}}
    config = load(
        "common: {a: 1, b: 2}\ndis: {common: {b: 3}}", overrides=["common.a=5", "gen.common.b=6"], **options
    )
    assert (config.gen, config.dis) == ({"n": 1, "common": {"a": 5, "b": 6}}, {"common": {"a": 5, "b": 3}})
    assert load("", **options) == {"gen": {"n": 1}}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(
            ("1e-4", 1e-4),
            ("1.0e10", 1e10),
            ("-.5E+3", -500.0),
            (".inf", float("inf")),
            ("1_000", 1000),
            ("010", 10),
        ),
        *(
            ("0x1F", 31),
            ("12:30:00", "12:30:00"),
            ("2024-01-02", "2024-01-02"),
            ("'1e-4'", "1e-4"),
            ("off", False),
        ),
        *(("!!python/tuple [1]", [1]), ("{on: 1}", {"on": 1}), ("=", "=")),
        *((".5e3", 500.0), ("-_", "-_"), ("._1", "._1"), ("0x_", "0x_")),
    ],
)
def test_scalars(load, text, value):
    found = load(f"a: {text}").to_dict()["a"]
    assert (found, type(found)) == (value, type(value))


def test_the_librarys_own_state_is_unchanged(load):
    load("a: 1e-4")
    assert (yaml.safe_load("1e-4"), yaml.load("010", yaml.CSafeLoader), yaml.safe_dump("1e-4")) == (
        "1e-4",
        8,
        "1e-4\n...\n",
    )


@given(
    st.dictionaries(
        st.text(), st.one_of(st.text(), st.text("019e.-_:x"), st.floats(allow_nan=False), st.integers())
    )
)
def test_what_is_dumped_loads_again(data):
    assert yaml_text.load(Config(data).to_yaml(), "")[0] == data


def test_merge_keys(load):
    config = load(
        "base: &base {a: 1, b: 2}\nmid: &mid {<<: *base, b: 3}\ntop: {<<: [*mid], a: 4}\nsame: *base"
    )
    config.same.a = 9
    assert (config.top, config.base) == ({"a": 4, "b": 3}, {"a": 1, "b": 2})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(load, encoding):
    assert load("name: é\r\nlr: 1e-4  \r\n".encode(encoding)) == {"name": "é", "lr": 1e-4}


BOMB = "l0: &l0 {a: 1, b: 2}\n" + "".join(
    f"l{n}: &l{n} {{<<: [{f'*l{n - 1}, ' * 9}]}}\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("o:\n  lr: 1\n  x: 2\n  lr: 3", r"c.yaml:4: 'o.lr' is given twice, on lines 2 and 4"),
        ("a: 1\nb: [1,\nc }", r"c.yaml:3: .* on line 2"),
        ("a:\n\tb: 1", r"c.yaml:2: .* is a tab, in '\\tb: 1'"),
        ("a: 1\nb: !!python/object/apply:os.getcwd []", "c.yaml:2: could not determine a constructor"),
        ("a: 1\nb: !!int x", "c.yaml:2: 'x' can't be read as int"),
        ("a: !!map x", "c.yaml:1: 'x' can't be read as map"),
        ("a: !!float " + "1:" * 200 + "1", "c.yaml:1: .* can't be read as float"),
        ("a: *missing", "c.yaml:1"),
        ("a: 1\n---\nb: 2", "c.yaml:2"),
        ("- 1", "must be lines of"),
        (b"a: 1\nb: caf\xe9\n", "c.yaml:2: .*not text in UTF-8"),
        ("a: &a [*a]", "inside what it refers to"),
        ("a: " + "[" * 100_000, "depth|32 levels"),
        ("a: " + "[" * 40 + "]" * 40, "32 levels"),
        ("l0: &l0 []\n" + "".join(f"l{n}: &l{n} [*l{n - 1}]\n" for n in range(1, 50)), "32 levels"),
        (BOMB, "100,000 values"),
        ("#" * (1 << 20) + "\n", "1,048,576 bytes"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_named_with_its_line(load, text, cause):
    with pytest.raises(ConfigError, match=cause):
        load(text)


TAGGED = {
    "map": {"{k: 1}": {"k": 1}, "{k}": {"k": None}},
    "set": {"{k}": {"k"}},
    "seq": {"[1]": [1], "[{k: 1}]": [{"k": 1}]},
    "python/tuple": {"[1]": [1], "[{k: 1}]": [{"k": 1}]},
    "omap": {"[{k: 1}]": [("k", 1)]},
    "pairs": {"[{k: 1}]": [("k", 1)]},
    "str": {text: text for text in ("", "x", "1", "~", "off", "aGk=", "2024-01-02")},
    "int": {"1": 1},
    "float": {"1": 1.0},
    "bool": {"off": False},
    "null": {"": None, "~": None},
    "binary": {"": b"", "aGk=": b"hi"},
    "timestamp": {"2024-01-02": datetime.date(2024, 1, 2)},
    "merge": {},
    "value": {},
    "yaml": {},
}


@pytest.mark.parametrize("tag", TAGGED)
def test_a_tag_takes_what_fits_it_and_anything_else_is_an_error_with_its_line(load, tag):
    for text in sorted({text for fitting in TAGGED.values() for text in fitting}):
        if text in TAGGED[tag]:
            assert load(f"a: 1\nb: !!{tag} {text}").to_dict()["b"] == TAGGED[tag][text]
            continue
        places = ["b: %s", "b:\n- %s", "? %s\n: 1", "<<: %s"] if TAGGED[tag] else ["b: %s"]
        for place in places:
            with pytest.raises(ConfigError, match=f"c.yaml:{2 + ('-' in place)}: (?!.*Node)"):
                load("a: 1\n" + place % f"!!{tag} {text}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name:\xa0x\nlr: 1", r"1: column 6 has a no-break space \(U\+00A0\)"),
        ("a:\n  b:\xa04", "2: column 5 has a no-break space"),
        ("a:\n\xa0\xa0b: 4", "2: column 1 has a no-break space"),
        ("é: 'a '\nlr: 1\u202f", "2: column 6 has a narrow no-break space"),
        ("a:\n-\xa0x", "2: column 2 has a no-break space"),
        ("a: [1,\xa02]", "1: column 7 has a no-break space"),
        ("a: 1\xa0# one", "1: column 5 has a no-break space"),
        ("a: 1\r\n\u200blr: 1", "2: column 1 has a zero width space"),
        ("name\uff1ax\nlr: 1", "1: column 5 has a fullwidth colon"),
        ("```yaml\na: 1\n```", "1: .*Markdown fence"),
        ("a: @x", "1: a value that begins with @ needs quotes"),
        ("api_key: s3cr3t: x", r"1: .*'api_key: \*\*\* x'"),
    ],
    ids=range(12),
)
def test_a_character_that_misleads_is_named_with_its_line(load, text, cause):
    with pytest.raises(ConfigError, match=f"c.yaml:{cause}"):
        load(text)


def test_an_odd_space_is_kept_in_text(load):
    config = load("a: 10\xa0km # x:\xa0\né: ['é', '\xa0']\nc: |\n  \xa0x:\xa0\n#\xa0\n")
    assert config == {"a": "10\xa0km", "é": ["é", "\xa0"], "c": "\xa0x:\xa0\n"}


def test_a_typed_number_may_be_written_in_any_form(load):
    @dataclass
    class Counts:
        steps: int = 1
        seed: int = np.int64(7)
        lr: float = 0.1

    config = load("steps: 1e5\nlr: '0.5'", defaults=Counts)
    assert repr(config.to_dict()) == repr({"steps": 100_000, "seed": 7, "lr": 0.5})
    with pytest.raises(ConfigError, match="'steps' is wrong"):
        load("steps: 1.5", defaults=Counts)


@pytest.mark.parametrize("text", ["@a", "*.pt", "a: b", "[x]/y", "#1", "2024", "a\udcff"], ids=range(7))
def test_a_path_in_an_override_may_hold_any_character(text):
    config = load_config(None, defaults={"a": "x", "b": Path()}, overrides=[f"a={text}", f"b={text}"])
    assert config == {"a": text, "b": text}


def test_a_missing_file_and_bad_overrides(load):
    with pytest.raises(FileNotFoundError, match=r"nowhere\.yaml"):
        load_config("nowhere.yaml")
    for override, cause in (("lr", "a.b=value"), ("a.b=1", "not a section"), ("c=[1", "override 'c=")):
        with pytest.raises(ConfigError, match=cause):
            load("a: 1", overrides=[override])


class Size(enum.Enum):
    SMALL = 1


class Layer(msgspec.Struct):
    width: int = 8


@dataclass
class Settings:
    name: str
    lr: float = 0.1
    data: Path = Path("data")
    size: Size = Size.SMALL
    head: Layer | None = field(default_factory=Layer)
    layers: list[Layer] = field(default_factory=list)


def test_typed_defaults(load, run_dir):
    config = load(
        "name: a\nlr: 1\ndata: /x\nlayers: [{}]\ncommon: {c: 1}",
        defaults=Settings,
        share={"common": ["head"]},
    )
    assert (type(config.lr), config.data, config.size, config.layers[0].width) == (
        float,
        Path("/x"),
        Size.SMALL,
        8,
    )
    assert config.head == {"width": 8, "common": {"c": 1}}
    config = load("", defaults=Settings("given"))
    with Bus(run_dir, []) as bus:
        bus.emit(HParams(config))
    assert load_config(run_dir / "config.yaml", defaults=Settings) == config


@pytest.mark.parametrize(
    ("text", "overrides", "cause"),
    [
        ("name: a\nhead:\n  widht: 1", [], r"c.yaml:3: there is no key 'head.widht'. Did you mean 'width'\?"),
        ("name: a\nlayers:\n- {}\n- {width: x}", [], "c.yaml:4: 'layers.1.width' is wrong: Expected `int`"),
        ("name: a", ["rl=1"], "the override 'rl=1': there is no key"),
        ("name: a", ["lr=fast"], "the override 'lr=fast': 'lr' is wrong"),
        ("name: a\ndata: 3", [], "c.yaml:2: 'data' is wrong"),
        ("lr: 1", [], "c.yaml: .*`name`"),
    ],
)
def test_typed_mistakes(load, text, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        load(text, defaults=Settings, overrides=overrides)


def test_omegaconf_is_logged_resolved_and_the_users_own_file_is_kept(run_dir):
    run_dir.mkdir()
    (run_dir / "config.yaml").write_text("mine: 1")
    with Bus(run_dir, [], strict=True) as bus:
        bus.emit(HParams(OmegaConf.create({"a": [1], "b": "${a}", "c": "???"})))
    assert (
        busylog.read(run_dir).hparams
        == load_config(run_dir / "config.busylog.yaml")
        == {"a": [1], "b": [1], "c": "???"}
    )
    assert (run_dir / "config.yaml").read_text() == "mine: 1"


def test_a_flush_waits_for_the_configs_copy_when_it_is_the_last_thing_logged(run_dir, monkeypatch):
    released, real = threading.Event(), MediaWriter._store
    monkeypatch.setattr(MediaWriter, "_store", lambda *given: released.wait() and real(*given))
    with Bus(run_dir, []) as bus:
        bus.emit(HParams(Config({"a": 1})))
        is_ok_without_it = bus.flush(0.5).ok
        released.set()
    assert (is_ok_without_it, load_config(run_dir / "config.yaml")) == (False, {"a": 1})


@pytest.mark.parametrize("wrap", [dict, Config, OmegaConf.create])
def test_a_bus_from_config(run_dir, wrap):
    subscribers = {
        "csv": {"filename": "a.csv"},
        "TensorBoard": None,
        "wandb": {"enabled": False},
        "console": False,
    }
    with Bus.from_config(wrap({"run_dir": str(run_dir), "subscribers": subscribers})) as bus:
        bus.emit(Metrics({"loss": 1}))
    assert (list(bus.stats().subscribers), csv_rows(run_dir / "a.csv")[1]) == (
        ["Csv", "TensorBoard"],
        ["0", "1"],
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"subscribers": ["tensorbord"]}, "Did you mean 'tensorboard'.*wandb"),
        ({"subscribers": {"csv": {"sep": "_", "enabled": False}}}, "no option 'sep'.*separator"),
        ({"subscribers": {"wandb": {"projet": "p"}}}, "Did you mean 'project'"),
        ({"subscribers": {"csv": "a.csv"}}, "must have options"),
        ({"stict": True}, "Did you mean 'strict'"),
    ],
)
def test_unknown_names_list_the_valid_ones(config, cause):
    with pytest.raises(ConfigError, match=cause):
        Bus.from_config(config, run_dir=None)


def test_the_listed_wandb_options_are_real():
    import inspect

    import wandb

    assert set(INIT_OPTIONS) <= set(inspect.signature(wandb.init).parameters)


def test_hydra_and_the_switch(run_dir, monkeypatch):
    wandb = {"_target_": "busylog.subscribers.WandB", "tags": ["a"], "summary": {"loss": "min"}}
    config = OmegaConf.create({"_target_": "busylog.Bus", "run_dir": str(run_dir), "subscribers": [wandb]})
    with monkeypatch.context() as patch:
        patch.setenv("BUSYLOG_DISABLED", "1")
        assert (instantiate(config).enabled, run_dir.exists()) == (False, False)
    assert instantiate(config).close().ok
    assert wandb_run(run_dir).info.tags == ["a"]


def test_paths_and_overrides_mean_what_they_say(load):
    defaults = {"model": {"depth": 4}, "betas": (0.9, 0.99), "name": "a", "by": {1: "a"}}
    config = load("model.depth: 8", defaults=defaults, overrides=["betas.1=0.95", "name=007 #3", "by.2=b"])
    assert config == {"model": {"depth": 8}, "betas": (0.9, 0.95), "name": "007 #3", "by": {1: "a", 2: "b"}}


def test_post_init_is_not_applied_twice():
    @dataclass
    class Scaled:
        lr: float = 1.0

        def __post_init__(self):
            self.lr *= 4

    assert load_config(None, defaults=Scaled()).lr == 4


def test_a_section_can_be_shared_into_an_item_of_a_list(tmp_path):
    @dataclass
    class Layer:
        width: int = 1

    @dataclass
    class Stack:
        layers: list[Layer] = field(default_factory=list)

    (path := tmp_path / "a.yaml").write_text("common: {seed: 3}\nlayers: [{width: 2}]")
    assert load_config(path, defaults=Stack, share={"common": ["layers.0"]})["layers.0.common.seed"] == 3
