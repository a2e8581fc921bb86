import numpy as np
import wandb
from tensorboardX import SummaryWriter

wandb.init(project="older", config={"lr": 0.1}, sync_tensorboard=True)
writer = SummaryWriter(logdir="board")
writer.add_text("notes", "*first* try")
for step in range(0, 40, 10):
    writer.add_scalar("losses/policy", 1 / (step + 1), step)
    writer.add_scalar("mean reward", step, step)
    writer.add_histogram("weights", np.arange(step + 2.0), step)
    writer.add_image("frame", np.full((3, 4, 4), step, np.uint8), step)
writer.close()
wandb.finish()
