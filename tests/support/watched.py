"""A small model, a loop that trains it, and a plain and slow reference for what a watcher logs."""

import copy
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, blocks=3):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.call = None

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x) if self.call is None else self.call(block, x)
        return self.head(x)


def tokens(step, part):
    """Micro-batches differ in size, so that a mean of means would be wrong."""
    return torch.randint(11, (2 + part % 2, 5), generator=torch.Generator().manual_seed(step * 10 + part))


def loss_of(output):
    floats = [each for each in tree_leaves(output) if torch.is_tensor(each) and each.is_floating_point()]
    return sum((each.float() - 1).square().mean() for each in floats)


def train(model, optimizer, watcher=None, steps=range(4), parts=(0, 1), batch=tokens, context=nullcontext):
    for step in steps:
        for part in parts:
            with context():
                loss = loss_of(model(batch(step, part)))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if watcher:
            watcher.emit(step)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)


class Reference:
    """Stands in for the optimizer and the watcher of a copy of an eager model, and keeps every tensor."""

    def __init__(self, model, make_optimizer=sgd, paths=None):
        self.model = model = copy.deepcopy(model)
        self.optimizer = make_optimizer(model)
        self.zero_grad, self.rows, self.row = self.optimizer.zero_grad, {}, {}
        self.outputs, self.gradients = defaultdict(list), defaultdict(list)
        for path, module in model.named_modules():
            if path in paths if paths else not [*module.children()]:
                module.register_forward_hook(lambda _, __, output, path=path: self._keep(path, output))

    def _keep(self, path, output):
        def kept(each):
            if not (torch.is_tensor(each) and each.is_floating_point()):
                return each
            self.outputs[path].append(each.detach().double().flatten().clone())
            if each.requires_grad:
                each = each.clone()
                each.register_hook(lambda gradient: self._keep_gradient(path, gradient))
            return each

        return torch.utils._pytree.tree_map(kept, output)

    def _keep_gradient(self, path, gradient):
        if gradient is not None:
            self.gradients[path].append(gradient.double().flatten().clone())

    def step(self):
        named = dict(self.model.named_parameters())
        before = {name: each.detach().double().clone() for name, each in named.items()}
        norms = {n: p.grad.to_dense().double().norm() for n, p in named.items() if p.grad is not None}
        self.optimizer.step()
        self.row = {f"weight_norm/{name}": each.norm() for name, each in before.items()}
        self.row |= {f"grad_norm/{name}": norm for name, norm in norms.items()}
        self.row["grad_norm/total"] = torch.stack([*norms.values()]).norm()
        for name in norms:
            if before[name].any():
                self.row[f"update_ratio/{name}"] = (named[name] - before[name]).norm() / before[name].norm()

    def emit(self, step):
        for path, parts in self.outputs.items():
            values = torch.cat(parts)
            self.row[f"output_mean/{path}"] = values.mean()
            self.row[f"output_rms/{path}"] = values.square().mean().sqrt()
            self.row[f"output_max/{path}"] = values.abs().max()
        for path, parts in self.gradients.items():
            self.row[f"output_grad_rms/{path}"] = torch.cat(parts).square().mean().sqrt()
        self.rows[step] = {name: value.item() for name, value in self.row.items()}
        self.outputs.clear()
        self.gradients.clear()

    def trained(self, **options):
        train(self.model, self, self, **options)
        return self.rows


def logged(events):
    rows = [event for event in events if getattr(event, "detail", False)]
    assert len({row.step for row in rows}) == len(rows)
    return {row.step: row.values for row in rows}


def assert_agree(rows, expected, steps, tolerance=1e-4):
    assert list(rows) == list(steps)
    for step in steps:
        assert rows[step].keys() == expected[step].keys()
        assert rows[step] == pytest.approx(expected[step], rel=tolerance, abs=tolerance / 100)
