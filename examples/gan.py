"""A GAN with two optimizers: `handle_batch` does its own backward passes and steps."""

import torch
from torch import nn
from torch.nn.functional import softplus

from collation_facade import TensorLoader
from core_runner import Runner

NOISE = 4


class GanRunner(Runner):
    def handle_batch(self, batch):
        real = batch["points"]
        critic = self.model["discriminator"]
        fake = self.model["generator"](torch.randn(len(real), NOISE, device=real.device))
        self.update("discriminator", softplus(-critic(real)) + softplus(critic(fake.detach())))
        self.update("generator", softplus(-critic(fake)))

    def update(self, name, losses):
        loss = losses.mean()
        self.optimizer[name].zero_grad()
        loss.backward()
        self.optimizer[name].step()
        self.batch_metrics[f"{name}_loss"] = loss.detach()


def build_network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


torch.manual_seed(0)
points = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(12_800, 2)
models = {"generator": build_network(NOISE, 2), "discriminator": build_network(2, 1)}
optimizers = {
    name: torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.5, 0.9))
    for name, model in models.items()
}
runner = GanRunner(models)
runner.train(
    loaders={"train": TensorLoader({"points": points}, 128, shuffle=True)},
    optimizer=optimizers,
    num_epochs=10,
)

with torch.no_grad():
    generated = models["generator"](torch.randn(4096, NOISE, device=runner.device)).cpu()
print(f"distance between the real and generated means {points.mean(0).dist(generated.mean(0)):.2f}")
