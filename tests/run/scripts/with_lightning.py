import sys

import lightning
import numpy as np
import torch
from lightning.pytorch.loggers import WandbLogger


class Model(lightning.LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("train/loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.layer(batch).square().mean(), sync_dist=True)

    def on_validation_end(self):
        picture = np.full((4, 4, 3), self.global_step, np.uint8)
        self.logger.log_image("samples", [picture, picture + 1], caption=["a", "b"])
        self.logger.log_text("words", ["step", "word"], [[self.global_step, "hello"]])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    lightning.seed_everything(0)
    batches = torch.utils.data.DataLoader(torch.randn(16, 3), batch_size=2)
    trainer = lightning.Trainer(
        logger=WandbLogger(project="lit", name="ddp", log_model=True),
        accelerator="cpu",
        devices=2,
        strategy=sys.argv[1] if sys.argv[1:] else "ddp",
        max_epochs=2,
        log_every_n_steps=1,
    )
    trainer.fit(Model(), batches, batches)
