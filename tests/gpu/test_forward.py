"""The trackers of the forward pass and of Adam's state, on the device."""

import torch

import gradmeter
from gradmeter import track
from tests import forward_models
from tests.gpu.device import DEVICE, Case, no_host_wait

FORWARD = [*forward_models.trackers(), track.Adam(every=1)]


class TestForward(Case):
    def test_the_values_are_right_and_the_host_never_waits(self):
        model, tokens = forward_models.make_model().to(DEVICE), forward_models.tokens_of(1).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3, fused=True)
        with gradmeter.attach(model, optimizer, track=[*FORWARD, track.Stats("grad")]) as meter:
            with no_host_wait():
                forward_models.loss_of(model(tokens), tokens).backward()
                optimizer.step()
            forward_models.check_first_step(meter.latest())
