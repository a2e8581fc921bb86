"""A learner and three actor processes learn which arm of a bandit pays best. Each logs to the same run.

python examples/actors.py runs/bandit
"""

import multiprocessing
import sys
from multiprocessing.connection import Connection

import numpy as np

from busylog import Bus, Metrics

PAYOFFS = np.array([0.1, 0.3, 0.9, 0.2])
ACTORS, EPISODES, PULLS = 3, 40, 32


def chances(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits) / np.exp(logits).sum()


def act(bus: Bus, number: int, learner: Connection) -> None:
    """`bus` attaches to the run at its first event. `busylog.current()` would do as well."""
    random = np.random.default_rng(number)
    for episode in range(EPISODES):
        arms = random.choice(len(PAYOFFS), PULLS, p=chances(learner.recv()))
        rewards = random.random(PULLS) < PAYOFFS[arms]
        # With a prefix, TensorBoard draws a curve for each actor.
        bus.emit(Metrics({"reward": rewards.mean()}, episode, axis="episode", prefix=f"actor{number}"))
        learner.send((arms, rewards))


def learn(run_dir: str) -> None:
    context, logits = multiprocessing.get_context("spawn"), np.zeros(len(PAYOFFS))
    with Bus(run_dir, if_exists="new") as bus:
        pipes = [context.Pipe() for _ in range(ACTORS)]
        actors = [
            context.Process(target=act, args=(bus, number, theirs), name=f"actor{number}")
            for number, (_, theirs) in enumerate(pipes)
        ]
        for actor, (ours, _) in zip(actors, pipes, strict=True):
            actor.start()
            ours.send(logits)
        for step in range(ACTORS * EPISODES):
            pipe = pipes[step % ACTORS][0]
            arms, rewards = pipe.recv()
            advantages = rewards - rewards.mean()
            bus.emit(Metrics({"learner/loss": -(advantages * np.log(chances(logits)[arms])).mean()}, step))
            logits += np.bincount(arms, advantages, len(PAYOFFS)) / PULLS
            if step < ACTORS * (EPISODES - 1):
                pipe.send(logits)
        for actor in actors:
            actor.join()


if __name__ == "__main__":
    learn(sys.argv[1])
