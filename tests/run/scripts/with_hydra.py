from contextlib import nullcontext

import hydra
import wandb
from omegaconf import OmegaConf


@hydra.main(version_base=None)
def train(config):
    folder = f"trials/{hydra.core.hydra_config.HydraConfig.get().job.num}"
    run = wandb.init(
        project="swept", name=f"lr={config.lr}", config=OmegaConf.to_container(config), dir=folder
    )
    with run if config.form == "block" else nullcontext():
        for step in range(3):
            wandb.log({"step": step})
            wandb.log({"loss": 1 / (config.lr + step - 1)})
    wandb.finish()


train()
