"""Lightning, with a resume: `python examples/with_lightning.py [CHECKPOINT]`."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from busylog.integrations.lightning import BusLogger


class Model(lightning.LightningModule):
    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)  # Lightning calls .item() on this.
        self.logger.log({"direct/loss": loss})  # This never waits.
        if self.global_step >= 10:
            self.logger.log({"late": loss}, step=self.global_step * 8, axis="samples")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


trainer = lightning.Trainer(
    logger=BusLogger("runs/lightning"),
    callbacks=[ModelCheckpoint(filename="{step}", every_n_train_steps=4, save_top_k=-1)],
    max_epochs=3,
    log_every_n_steps=1,
    devices=1,
)
trainer.fit(
    Model(), torch.utils.data.DataLoader(torch.randn(40, 4), 8), ckpt_path=(sys.argv[1:] or [None])[0]
)
