"""Seconds a step in Lightning: lightning_case.py small|full NAME PLATFORM.

It runs `barebones`, with fused AdamW, TF32, pinned batches and channels last, and is not compiled.
"""

import statistics
import sys
import tempfile
import time

import lightning
import torch
import torch_networks
from step_common import report
from workloads import workloads


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.seconds = net.to(memory_format=torch.channels_last), []

    def training_step(self, batch):
        logits, labels = self.net(batch["x"]).flatten(0, -2), batch["y"].flatten().long()
        loss = torch.nn.functional.cross_entropy(logits, labels)
        self.loss = loss.detach()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    def on_train_epoch_start(self):
        self.began = time.perf_counter()

    def on_train_epoch_end(self):
        self.loss.item()  # waits for the device
        self.seconds.append(time.perf_counter() - self.began)


def main(size, name, platform):
    work = workloads(size, 1)[name]
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    place = torch.Tensor.pin_memory if platform == "gpu" else torch.Tensor.contiguous
    batches = [{k: place(torch.from_numpy(x)) for k, x in one.items()} for one in work.batches()]
    module = Module(getattr(torch_networks, work.network)(**work.options))
    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            accelerator=platform,
            devices=1,
            precision={"fp32": "32-true", "bf16": "bf16-mixed"}[work.precision],
            max_epochs=4,
            barebones=True,
            default_root_dir=folder,
        ).fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    report(statistics.median(module.seconds[1:]) / work.steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
