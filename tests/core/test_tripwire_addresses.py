"""The tripwire knows tensors by their addresses, which the allocator hands out again."""

import pytest
import torch
from loops import checked, close


@pytest.mark.parametrize("spare", range(4))
def test_a_reshaped_input_does_not_get_the_copy_of_an_earlier_tensor_at_its_address(spare):
    def program(protect):
        torch.manual_seed(0)
        weight, gradients = torch.randn(3, 3, requires_grad=True), []
        for iteration in range(200):
            others = [torch.ones(1) for _ in range(spare)]
            x = torch.randn(3, 3)
            loss = (weight * protect(x)).sum()
            if iteration % 5 == 4:  # too seldom for the window to meet it again
                x.t_()
            loss.backward()
            gradients.append(weight.grad)
            weight.grad = None
            del x, loss, others
        return gradients

    got, _ = checked(program, lambda x: x, check_iters=2)
    assert close(got, program(torch.clone))
