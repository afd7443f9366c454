import pytest
import torch
import transformers

import tensord.torch


@pytest.mark.full
@pytest.mark.parametrize("how", ["to", "load"])
def test_a_pretrained_model_switches_between_training_and_inference_on_the_device(service, tmp_path, how):
    config = transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=99, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([[1, 2, 3]])
    expected, device = model(tokens).logits, tensord.torch.device()
    if how == "to":
        model.to(device)
    else:
        service.tensors.update({f"pretrained/{key}": x.numpy() for key, x in model.state_dict().items()})
        tensord.torch.load(model, "pretrained/")
    torch.testing.assert_close(model.train().eval()(tokens.to(device)).logits.cpu(), expected)
