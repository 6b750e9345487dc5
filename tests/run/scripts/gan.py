"""Two networks that take turns, with two backward passes for one of them."""

import torch
from torch import nn
from torch.nn.functional import softplus

from tests.run.truth import LIMIT, STEPS, Truth, gradients_of

torch.manual_seed(0)
truth = Truth()
generator = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
critic = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))
for_generator, for_critic = (torch.optim.Adam(own.parameters(), 0.01) for own in (generator, critic))
for _ in range(STEPS):
    generator.zero_grad()
    fake = generator(torch.randn(16, 4))
    fooled = softplus(-critic(fake)).mean()
    fooled.backward()
    truth.note(gradients_of(generator), fooled, "generator")
    for_generator.step()

    critic.zero_grad()
    losses = [softplus(-critic(torch.randn(16, 2) + 3)).mean(), softplus(critic(fake.detach())).mean()]
    for loss in losses:
        loss.backward()
    truth.note(gradients_of(critic), sum(losses), "critic")
    nn.utils.clip_grad_value_(critic.parameters(), LIMIT)
    for_critic.step()
truth.save(generator, critic)
