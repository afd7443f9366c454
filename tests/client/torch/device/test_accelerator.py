import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.full)])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_pins_its_batches(tensord_device, context):
    data = torch.arange(12.0).reshape(6, 2)
    total = torch.zeros(2, device=tensord_device)
    options = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    for (batch,) in DataLoader(TensorDataset(data), 2, shuffle=True, pin_memory=True, **options):
        assert batch.is_pinned()
        total += batch.to(tensord_device, non_blocking=True).sum(0)
    assert total.to("cpu", non_blocking=True).tolist() == [30, 36]


def test_pinning_copies_a_tensor_once(tensord_device):
    x = torch.arange(3)
    pinned = x.pin_memory()
    assert (x.is_pinned(), pinned[1:].is_pinned(), pinned.tolist()) == (False, True, [0, 1, 2])
    assert pinned.pin_memory() is pinned


def test_the_accelerator_synchronizes_the_device(tensord_device, programs):
    x = torch.ones(3, device=tensord_device) * 2
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert (len(programs), torch.accelerator.current_accelerator().type) == (1, x.device.type)
