"""A watched model is saved, copied and left as if it had never been watched."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from support.watched import Net, Reference, assert_agree, logged, sgd, tokens, train
from torch.optim.swa_utils import AveragedModel

from busylog.testing import RecordingBus


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def attributes(model, optimizer):
    return [
        {name: len(value) if isinstance(value, dict) else None for name, value in vars(each).items()}
        for each in (*model.modules(), optimizer)
    ]


def test_what_is_saved_has_nothing_of_the_watcher(bus):
    model = Net()
    optimizer, before = sgd(model), saved(model.state_dict())
    bus.watch(model, optimizer)
    assert saved(model.state_dict()) == before
    assert b"busylog" not in saved(model) + saved(optimizer) + saved(optimizer.state_dict())
    loaded = torch.load(io.BytesIO(saved(model)), weights_only=False)
    assert attributes(loaded, optimizer) == attributes(Net(), optimizer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, AveragedModel, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_not_watched(bus, duplicate):
    model = Net()
    expected = Reference(model).trained()
    model.watcher = bus.watch(model, optimizer := sgd(model), every=3)
    other = duplicate(model)
    other(tokens(99, 0)).sum().backward()
    getattr(other, "module", other).watcher.emit(0)
    train(model, optimizer, model.watcher)
    assert_agree(logged(bus.recorded.events), expected, [0, 3])


@pytest.mark.parametrize("ending", ["remove", "close"])
def test_removal_leaves_no_trace(ending):
    model = Net()
    train(model, optimizer := sgd(model), steps=[0])
    before = attributes(model, optimizer)
    with RecordingBus() as bus:
        watchers = [bus.watch(model, optimizer, every=1, prefix=prefix) for prefix in "ab"]
        train(model, optimizer, watchers[0], [1])
        waiting = model(tokens(0, 0)).sum()
        for watcher in watchers * 2 * (ending == "remove"):
            watcher.remove()
            watcher.emit(2)
        assert list(logged(bus.recorded.events)) == [1]
    waiting.backward()
    assert attributes(model, optimizer) == before
    alive = weakref.ref(model.head.weight)
    del model, optimizer, waiting
    gc.collect()
    assert alive() is None


def test_the_random_stream_is_untouched(bus):
    model = Net()
    state = torch.get_rng_state()
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, recorder=2))
    assert torch.equal(torch.get_rng_state(), state)
