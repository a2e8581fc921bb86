"""How often the default alert for spikes is wrong on healthy trainings, and which planted spikes it sees.

It trains each model for real, which takes about five minutes. `--curves FILE` keeps the curves for next time.
"""

import argparse
import inspect
import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from method import Table
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from busylog.subscribers.spikes import Problem, Repeats, Spikes

Curves = dict[str, list[float]]


def _digits() -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels).float() / 16, torch.tensor(labels)


def _mlp(*sizes: int) -> nn.Module:
    layers = [each for pair in zip(sizes, sizes[1:]) for each in (nn.Linear(*pair), nn.LeakyReLU(0.2))]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


def _stepped(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def classifier(batch: int, seed: int) -> Curves:
    (pixels, labels), model = _digits(), _mlp(64, 64, 10)
    optimizer = torch.optim.Adam(model.parameters())
    picks = (torch.randint(len(labels), (batch,)) for _ in range(5000))
    return {
        "loss": [_stepped(optimizer, functional.cross_entropy(model(pixels[at]), labels[at])) for at in picks]
    }


def gan(is_wasserstein: bool, seed: int) -> Curves:
    pixels, maker, judge = _digits()[0], _mlp(16, 64, 64), _mlp(64, 64, 1)
    makers, judges = (torch.optim.Adam(each.parameters(), 1e-3, (0.5, 0.999)) for each in (maker, judge))
    cost: Callable[[torch.Tensor], torch.Tensor] = (lambda x: x) if is_wasserstein else functional.softplus
    curves: Curves = defaultdict(list)
    for _ in range(5000):
        real, fake = pixels[torch.randint(len(pixels), (32,))], maker(torch.randn(32, 16)).sigmoid()
        curves["d_loss"].append(_stepped(judges, (cost(-judge(real)) + cost(judge(fake.detach()))).mean()))
        for weight in judge.parameters() if is_wasserstein else ():
            weight.data.clamp_(-0.1, 0.1)
        curves["g_loss"].append(_stepped(makers, cost(-judge(fake)).mean()))
    return curves


def language_model(seed: int) -> Curves:
    text = torch.tensor(list(inspect.getsource(argparse).encode("ascii", "ignore"))).unfold(0, 33, 1)
    embed, head = nn.Embedding(128, 32), nn.Linear(32, 128)
    layer, mask = (
        nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True),
        torch.ones(32, 32).triu(1).bool(),
    )
    optimizer = torch.optim.AdamW(nn.ModuleList([embed, layer, head]).parameters(), 3e-3)
    batches = (text[torch.randint(len(text), (16,))] for _ in range(3000))
    losses = (
        functional.cross_entropy(head(layer(embed(each[:, :-1]), mask)).mT, each[:, 1:]) for each in batches
    )
    return {"loss": [_stepped(optimizer, loss) for loss in losses]}


def agent(algorithm: str, task: str, steps: int, seed: int, **options: object) -> Curves:
    import stable_baselines3
    from stable_baselines3.common.logger import Logger

    curves: Curves = defaultdict(list)

    class Keeping(Logger):
        def record(self, key: str, value: object, exclude: object = None) -> None:
            if "loss" in key:
                curves[key].append(float(value))

    model = getattr(stable_baselines3, algorithm)("MlpPolicy", task, seed=seed, **options)
    model.set_logger(Keeping(None, []))
    model.learn(steps)
    return curves


TRAININGS: dict[str, Callable[[int], Curves]] = {
    "A language model": language_model,
    "A classifier, batches of 64": partial(classifier, 64),
    "A classifier, batches of 4": partial(classifier, 4),
    "A GAN": partial(gan, False),
    "A Wasserstein GAN": partial(gan, True),
    "PPO": partial(agent, "PPO", "CartPole-v1", 20_000, n_steps=64, n_epochs=2),
    "A2C": partial(agent, "A2C", "CartPole-v1", 15_000),
    "DQN": partial(agent, "DQN", "CartPole-v1", 15_000),
    "SAC": partial(agent, "SAC", "Pendulum-v1", 2000, batch_size=64, policy_kwargs={"net_arch": [64, 64]}),
}


def trained(seeds: range) -> dict[str, list[Curves]]:
    torch.set_num_threads(1)
    return {
        name: [(torch.manual_seed(seed), train(seed))[1] for seed in seeds]
        for name, train in TRAININGS.items()
    }


def _spikes(curve: list[float]) -> dict[int, Problem]:
    spikes = Spikes()
    return {at: problem for at, value in enumerate(curve) if (problem := spikes.problem(value))}


def _alerts(curves: Curves) -> int:
    """Each training takes less than the ten minutes for which a repeat is held back."""
    repeats = Repeats()
    found = ((name, problem) for name, curve in curves.items() for problem in _spikes(curve).values())
    return sum(repeats.is_due(problem.kind, name, 0, problem.size) for name, problem in found)


def _sees(curve: list[float], at: int, factor: float) -> bool:
    level = sum(map(abs, curve[at - 20 : at])) / 20
    return at in _spikes([*curve[:at], factor * level])


def judged(runs: dict[str, list[Curves]]) -> Table:
    factors = (2, 10, 1000)
    table = Table(
        "Alerts on healthy runs",
        ["", "Points", "Taken for spikes", "Alerts", *(f"Sees {each} times the usual" for each in factors)],
    )
    for name, seeds in runs.items():
        curves = [curve for each in seeds for curve in each.values()]
        places = [(curve, len(curve) * tenth // 10) for curve in curves for tenth in range(3, 10)]
        seen = (sum(_sees(curve, at, factor) for curve, at in places) / len(places) for factor in factors)
        alarms = sum(len(_spikes(curve)) for curve in curves)
        counts = (sum(map(len, curves)), alarms, sum(map(_alerts, seeds)))
        table.rows.append([name, *(f"{each:,}" for each in counts), *(f"{each:.0%}" for each in seen)])
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(2, 4), metavar=("FIRST", "STOP"))
    parser.add_argument("--curves", type=Path)
    arguments = parser.parse_args()
    is_kept = arguments.curves and arguments.curves.exists()
    runs = json.loads(arguments.curves.read_text()) if is_kept else trained(range(*arguments.seeds))
    if arguments.curves:
        arguments.curves.write_text(json.dumps(runs))
    print(judged(runs).markdown())
