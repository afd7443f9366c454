"""Work that PyTorch leaves on the caller's machine is reported."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture
def reports(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "tensord.torch"]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.head = nn.LSTM(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.recurrent(x)[0])


class Generator(nn.Module):
    def forward(self, x):
        return x * 2

    def generate(self, x):
        return self(self(x))


@pytest.mark.parametrize("make", [Tagger, lambda: nn.LSTM(3, 4), lambda: nn.GRU(3, 4), lambda: nn.RNN(3, 4)])
@torch.no_grad()
def test_a_recurrent_layer_is_reported_at_the_first_call(remote, reports, make):
    compiled, x = remote(model := make()), torch.randn(5, 3)
    torch.testing.assert_close(compiled(x), model(x))
    first = reports()
    assert any("runs on this machine" in report and "LSTM" in report for report in first)
    compiled(x)
    assert reports() == first


@pytest.mark.full
@torch.no_grad()
def test_the_manuals_settings_send_an_lstm_to_the_service(remote, reports, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, x = Tagger(), torch.randn(5, 3)
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.testing.assert_close(remote(model, fullgraph=True)(x), model(x))
    assert not reports()


def test_a_function_that_pytorch_gives_up_on_is_reported(remote, reports):
    def loop(x):
        for _ in range(2):
            x = x * 2 if x.sum() > 0 else -x
        return x

    remote(loop)(torch.ones(2))
    assert f"loop ({__file__}:{loop.__code__.co_firstlineno})" in reports()[0]


def test_the_recompile_limit_is_reported(remote, reports, sent):
    compiled = remote(lambda x: x + 1)
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(torch.ones(2))
        assert not reports()
        compiled(torch.ones(2).double())
    [report] = reports()
    assert "recompile limit, so its further variants run on this machine" in report
    assert len(sent) == 1


def test_generate_is_reported_unless_the_model_itself_is_compiled(remote, reports, sent, url):
    compiled, x = remote(model := Generator()), torch.ones(2)
    compiled(x)
    assert not reports()
    sent.clear()
    torch.testing.assert_close(compiled.generate(x), x * 4)
    assert "generate runs on this machine" in reports()[0]
    assert not sent

    model.compile(backend="tensord", options={"url": url})
    torch.testing.assert_close(compiled.generate(x), x * 4)
    assert (len(reports()), len(sent)) == (1, 2)


@torch.no_grad()
def test_other_backends_and_whole_graphs_are_not_reported(remote, reports):
    remote(nn.Linear(3, 2))(x := torch.randn(5, 3))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        remote(Tagger(), fullgraph=True)(x)
    torch.compile(Tagger(), backend="eager")(x)
    torch.compile(Generator(), backend="eager").generate(x)
    assert not reports()
