import torch


def test_a_read_is_sent_again_only_if_its_data_or_its_ops_differ(tensord_device, programs):
    def count_above(numbers, bound, dtype=torch.float32):
        return (torch.tensor(numbers, dtype=dtype).to(tensord_device) > bound).sum().item()

    assert [count_above([1, 5, 9, 77], 4.5) for _ in range(3)] == [3, 3, 3]
    assert len(programs) == 1

    assert count_above([1, 5, 2, 77], 4.5) == 2
    assert count_above([1, 5, 9, 77], 9.5) == 1
    assert count_above([-1, 77], 4.5, torch.int8) == 1
    assert count_above([255, 77], 4.5, torch.uint8) == 2  # These are the same bytes.


def test_two_results_of_one_op_are_told_apart(tensord_device):
    for _ in range(2):
        assert torch.tensor([3.0, 8.0], device=tensord_device).aminmax().min.item() == 3
        assert torch.tensor([3.0, 8.0], device=tensord_device).aminmax().max.item() == 8
