import copy
import io
import json

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

NAMES = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
READING = ("ASGD", "Adafactor")  # Their algorithms read tensors of the device.
CASES = [
    *[(name, {"foreach": foreach}) for name in NAMES for foreach in (False, True)],
    *[("SGD", {"momentum": 0.9, "weight_decay": 0.1, "foreach": foreach}) for foreach in (False, True)],
    ("Muon", {}),
]
FUSED_CASES = [
    ("AdamW", {}),
    ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "dampening": 0.2, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1}),
]


def train(device, name, options, steps=7, after_step=float):
    """Train with a schedule, clipping and accumulation, and return the losses and the weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 2, bias=False)).to(device)
    optimizer = getattr(optim, name)(model.parameters(), lr=0.02, **options)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    losses = []
    for batches in torch.randn(steps, 2, 3, 4):
        optimizer.zero_grad()
        for batch in batches:
            (loss := (model(batch.to(device)) - 1).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        losses.append(after_step(loss.detach()))
    return losses, model.state_dict()


def assert_trains_like_eager(device, programs, name, options):
    losses, weights = train(device, name, options, steps=9)
    plans = [json.dumps(program.steps) for program in programs if program.sent_as != "steps"]
    if name not in READING:
        assert len(programs) <= 9
        assert programs[-1].sent_as != "steps"
        assert plans[-1] == plans[-2]
    tolerance = 2e-2 if name == "Muon" else 1e-5  # It computes in bfloat16.
    assert_close((losses, weights), train("cpu", name, options, 9), atol=tolerance, rtol=1e-4, check_device=False)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_an_optimizer_repeats_one_request_and_agrees_with_eager(tensord_device, programs, name, options):
    assert_trains_like_eager(tensord_device, programs, name, options)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "options"), FUSED_CASES, ids=str)
def test_a_fused_optimizer_repeats_one_request_and_agrees_with_eager(tensord_device, programs, name, options):
    assert_trains_like_eager(tensord_device, programs, name, {"fused": True, **options})


def test_a_loop_that_reads_nothing_sends_a_request_for_each_step(tensord_device, programs):
    train(tensord_device, "AdamW", {}, after_step=id)
    assert len(programs) == 6  # The first two steps go together.


def test_lbfgs_agrees_with_eager(tensord_device):
    def minimize(device):
        x = torch.tensor([1.0, -2.0], dtype=torch.float64, device=device, requires_grad=True)
        optimizer = optim.LBFGS([x], max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := (x.cosh() + x).sum()).backward()
            return loss

        optimizer.step(closure)
        return x.cpu()

    assert_close(minimize(tensord_device), minimize("cpu"))


@pytest.mark.parametrize("fused", [False, True])
def test_training_resumes_from_a_saved_optimizer(tensord_device, fused):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3, device=tensord_device)).square().sum().backward()
        optimizer.step()

    model = nn.Linear(3, 2).to(tensord_device)
    step(model, optimizer := optim.AdamW(model.parameters(), 0.1, fused=fused))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    resumed = optim.AdamW(twin.parameters(), fused=fused)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))

    step(model, optimizer)
    step(twin, resumed)
    assert_close(twin.cpu().state_dict(), model.cpu().state_dict())
