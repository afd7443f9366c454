"""`generate` from transformers runs unmodified on the device, and its cache stays on the service."""

import copy

import pytest
import torch

from tests.client.torch import networks

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"), pytest.mark.sampled(1)]
each_model = pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])

PROMPT = torch.tensor([[0, 0, 7, 21, 9], [30, 4, 18, 5, 44]])


def build(name):
    """Large weights keep the model from repeating one token, and its best scores apart."""
    model = getattr(networks, name)()[0].eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model


def generate(model, count=8, **settings):
    prompt = PROMPT.to(model.device)
    return model.generate(prompt, attention_mask=prompt != 0, min_new_tokens=count, max_new_tokens=count, **settings)


@each_model
@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"do_sample": True, "top_k": 1}],
    ids=["greedy", "beam search", "static cache", "sampling the best token"],
)
def test_it_gives_eagers_tokens(tensord_device, name, settings):
    model = build(name)
    tokens = generate(copy.deepcopy(model).to(tensord_device), **settings)
    assert tokens.device == tensord_device
    assert tokens.tolist() == generate(model, **settings).tolist()


@each_model
def test_sampling_repeats_with_its_seed(tensord_device, name):
    model = build(name).to(tensord_device)

    def sample(seed):
        torch.manual_seed(seed)
        return generate(model, 4, do_sample=True, top_p=0.9, temperature=2.0).tolist()

    assert sample(1) == sample(1) != sample(2)


@each_model
@pytest.mark.parametrize("do_sample", [False, True])
def test_a_token_takes_at_most_two_requests_and_uploads_no_cache(tensord_device, sent, name, do_sample):
    model = build(name).to(tensord_device)
    generate(model, 2, do_sample=do_sample).tolist()

    costs = []
    for count in (2, 8):
        sent.clear()
        generate(model, count, do_sample=do_sample).tolist()
        requests = [request for request in sent if not request.only_releases]
        costs.append((len(requests), sum(request.uploaded for request in sent)))
    assert 0 < costs[1][0] - costs[0][0] <= 2 * 6
    assert costs[1][1] - costs[0][1] <= 200 * 6  # One token's keys and values are at least 256 bytes.
