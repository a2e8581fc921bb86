"""An overflow is planted in each module of real architectures in turn, and that module must be blamed."""

import itertools
import math
import re

import pytest
import torch
import transformers
from support.watched import Net, loss_of, sgd, tokens, train
from torch import nn
from torch.utils._pytree import tree_map_only

from busylog import Alert
from busylog.testing import RecordingBus

SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
OF_TEXT = SIZES | {"vocab_size": 16, "num_key_value_heads": 2}
IDS = torch.arange(12).view(2, 6)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**OF_TEXT)), {
        "input_ids": IDS,
        "labels": IDS,
    }


def mixtral():
    config = transformers.MixtralConfig(**OF_TEXT, num_local_experts=3)
    return transformers.MixtralForCausalLM(config), {"input_ids": IDS, "labels": IDS}


def vit():
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)
    )
    return model, {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}


def forwards(tensor):
    return tensor + math.inf


def backwards(tensor):
    """The same values, but the slope of a root at 0 is infinite."""
    return tensor + (tensor - tensor.detach()).sqrt()


def plant(module, overflow, at_the_end):
    """Returns a list that is not empty once the fault has been reached."""
    forward, reached = module.forward, []

    def spoil(tensor):
        if not (
            tensor.requires_grad if overflow is backwards or not at_the_end else tensor.is_floating_point()
        ):
            return tensor
        reached.append(True)
        return overflow(tensor)

    def faulty(*arguments, **options):
        if at_the_end:
            return tree_map_only(torch.Tensor, spoil, forward(*arguments, **options))
        arguments, options = tree_map_only(torch.Tensor, spoil, (arguments, options))
        return forward(*arguments, **options)

    module.forward = faulty
    return reached


@pytest.mark.parametrize("overflow", [forwards, backwards])
@pytest.mark.parametrize("make", [llama, mixtral, vit])
def test_the_module_with_the_overflow_is_named(make, overflow):
    torch.manual_seed(0)
    (model, batch), expected = make(), []
    with RecordingBus() as bus:
        for (path, module), at_the_end in itertools.product(model.named_modules(), (True, False)):
            watcher = bus.watch(model, recorder=2)
            for step in (2 * len(expected), 2 * len(expected) + 1):  # The second is a light step.
                reached = plant(module, overflow, at_the_end) if step % 2 else None
                model.zero_grad()
                model(**batch).loss.backward()
                watcher.emit(step)
            del module.forward
            model.zero_grad()
            watcher.remove()
            if reached and (at_the_end or "rotary" not in path):  # That one uses only its input's dtype.
                expected.append(path or ("(model)" if hasattr(model, "model") else "model"))
        # A first layer's fault shows only in its own parameters' gradients.
        assert [
            re.sub(r"^.* |\.(weight|bias)$", "", each.title) for each in bus.recorded.of(Alert)
        ] == expected
    assert len(expected) > 50


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.act = nn.Parameter(torch.ones(8)), nn.SiLU()

    def forward(self, x):
        return self.act(x * self.weight)


def test_a_module_with_weights_and_a_child_is_logged_and_blamed(bus):
    watcher = bus.watch(model := nn.Sequential(Gated(), nn.LayerNorm(8)), every=1)
    for step in range(2):
        model(torch.full((8,), 4.0))
        watcher.emit(step)
        model[0].weight.data.fill_(1e38)
    assert [alert.title for alert in bus.recorded.of(Alert)] == ["Not finite at step 1: inside 0"]
    assert bus.recorded.scalars("output_max/0")[0] == (
        0,
        pytest.approx(4 * torch.sigmoid(torch.tensor(4)).item()),
    )


def test_a_mask_of_infinities_is_no_alert_and_hides_none(bus):
    model = Net(1)
    model.mask = nn.Identity()
    model.call = lambda block, x: block(x) + model.mask(torch.full((8,), -math.inf)).exp()
    train(model, optimizer := sgd(model), watcher := bus.watch(model, optimizer, recorder=2))
    plant(model.head, forwards, at_the_end=True)
    loss_of(model(tokens(4, 0))).backward()
    watcher.emit(4)
    assert [alert.title for alert in bus.recorded.of(Alert)] == ["Not finite at step 4: the output of head"]


def test_a_backward_pass_is_blamed_for_the_forward_pass_that_follows_its_step(bus):
    watcher = bus.watch(model := Net(1), optimizer := sgd(model))
    plant(model.blocks[0].down, backwards, at_the_end=True)
    train(model, optimizer, steps=[0])
    model(tokens(1, 0))
    watcher.emit(0)
    assert bus.recorded.of(Alert)[0].title.endswith("the backward pass of blocks.0.down")


def test_a_child_that_ends_in_an_idle_dropout_is_not_blamed_for_its_parent(bus):
    model = Gated()
    model.act = Gated()
    model.act.act = nn.Dropout(0)
    model.act.forward = lambda x: model.act.act(model.act.first(x))
    model.act.first = nn.Linear(8, 8)
    watcher = bus.watch(model)
    plant(model, backwards, at_the_end=True)
    model(torch.ones(8)).sum().backward()
    watcher.emit(0)
    assert bus.recorded.of(Alert)[0].title.endswith("the backward pass of model")


class Probed(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.Linear(2, 1)

    def forward(self, batch):
        with torch.no_grad():
            features = self.frozen(batch["x"])
        return self.head(features)


@pytest.mark.parametrize(
    ("value", "place"), [(math.nan, "the input of model"), (1.0, "the output of frozen.1")]
)
def test_a_batch_in_a_dict_and_a_frozen_part_are_watched(bus, value, place):
    watcher = bus.watch(model := Probed())
    plant(model.frozen[1], forwards, at_the_end=True)
    model({"x": torch.full((2,), value)})
    watcher.emit(0)
    assert bus.recorded.of(Alert)[0].title.endswith(place)


def test_a_frozen_encoder_keeps_its_fast_path(bus, warned):
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval().requires_grad_(False)
    model, inputs = nn.Sequential(layer, nn.Linear(8, 1)), torch.randn(2, 5, 8)
    expected = model(inputs)
    bus.watch(model)
    assert torch.equal(model(inputs), expected) and not layer.linear1._forward_hooks
    assert ["fast path" in each for each in warned()] == [True]
