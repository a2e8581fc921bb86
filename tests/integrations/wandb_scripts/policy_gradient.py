"""In the manner of CleanRL: a dataclass of arguments, and episodes logged at the environment's step."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import wandb
from PIL import Image


@dataclass
class Args:
    seed: int = 1
    num_envs: int = 3
    updates: int = 6
    hidden: tuple = (8, 8)
    target_kl: float | None = None


args = Args()
random = np.random.default_rng(args.seed)
torch.manual_seed(args.seed)
policy = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)

with wandb.init(project="bandit", group="pg", job_type="train", config=vars(args), tags=["a", "b"]) as run:
    run.define_metric("charts/episodic_return", summary="max,mean")
    run.define_metric("losses/*", step_metric=run.define_metric("update", hidden=True))
    global_step = 0
    for update in range(args.updates):
        terms = []
        for _ in range(4):
            global_step += args.num_envs
            choice = torch.distributions.Categorical(logits=policy(torch.randn(args.num_envs, 4)))
            rewards = (actions := choice.sample()).numpy().astype(np.float32)
            terms.append(-(choice.log_prob(actions) * torch.from_numpy(rewards)).mean())
            for env in np.flatnonzero(random.random(args.num_envs) < 0.4):  # Several may end at one step.
                episode = {"charts/episodic_return": rewards[env], "charts/length": np.int64(env + 1)}
                run.log(episode, step=global_step)
        optimizer.zero_grad()
        (loss := torch.stack(terms).mean()).backward()
        optimizer.step()
        run.log({"losses/policy": loss, "update": update, "actions": actions, "kl": None}, step=global_step)
        run.log({"early_stop": update == 3, "timing": {"rollout": update / 8}}, step=global_step)
    run.log({"too_late": 1}, step=2)
    frames = [Image.new("RGB", (8, 8), (60 * at, 0, 0)) for at in range(4)]
    frames[0].save("episode.gif", save_all=True, append_images=frames[1:])
    run.log({"episode": wandb.Video("episode.gif", caption="the last", format="gif")}, commit=False)
    Path("episode.gif").unlink()
    run.log({"advantages": random.normal(size=100)})
    run.log({"after": run.step})
    run.alert("Solved", "in six updates", level=wandb.AlertLevel.WARN)
    run.notes = "it went well"
