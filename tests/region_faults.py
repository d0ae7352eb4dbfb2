"""Bodies for `loops.Net` that overwrite a saved tensor inside one compiled region, each beside a correct one."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


def residual(net, h):
    out = h.tanh()  # victim
    out += h  # culprit
    return out


def residual_right(net, h):
    return h.tanh() + h


def through_data(net, h):
    out = h.tanh()  # victim
    out.data.mul_(3)  # culprit
    return out


def through_data_right(net, h):
    out = h.tanh()
    return out + 2 * out.detach()


def into_a_view(net, h):
    out = h.sigmoid()  # victim
    out.t()[1:3] = 0  # culprit
    return out


def into_a_view_right(net, h):
    return h.sigmoid() * torch.tensor([1.0, 0, 0, 1])


def by_itself(net, h):
    out = h + 1
    out *= out  # victim, # culprit
    return out


def by_itself_right(net, h):
    return (h + 1) ** 2


def by_flag(net, h):
    out = h.tanh()  # victim
    return F.leaky_relu(out, 0.1, True)  # culprit


def by_flag_right(net, h):
    return F.leaky_relu(h.tanh(), 0.1)


def a_buffer(net, h):
    out = h @ net.scale  # victim
    net.scale.lerp_(h.detach(), 0.3)  # culprit
    return out


def a_buffer_right(net, h):
    out = h @ net.scale
    net.scale = net.scale.lerp(h.detach(), 0.3)
    return out


def a_weight(net, h):
    out = h @ net.table  # victim
    net.table.data.mul_(0.5)  # culprit
    return out


def a_weight_right(net, h):
    out = h @ net.table.clone()
    net.table.data.mul_(0.5)
    return out


def statistics(net, h):
    mean, variance = net.norm.running_mean, net.norm.running_var
    out = F.batch_norm(h, mean, variance)  # victim
    return out + F.batch_norm(h, mean, variance, training=True, momentum=0.5)  # culprit


def statistics_right(net, h):
    mean, variance = net.norm.running_mean, net.norm.running_var
    return F.batch_norm(h, mean.clone(), variance.clone()) + F.batch_norm(h, mean, variance, None, None, True, 0.5)


def in_checkpoint(net, h):
    def block(h):
        out = net.inner(h).tanh()  # victim
        out += h  # culprit
        return out

    return checkpoint(block, h, use_reentrant=False)


def in_checkpoint_right(net, h):
    return net.inner(h).tanh() + h


def after_checkpoint(net, h):
    out = checkpoint(lambda h: (h @ net.scale).sin(), h, use_reentrant=False)  # victim
    net.scale.mul_(0.9)  # culprit
    return out


def after_checkpoint_right(net, h):
    out = (h @ net.scale).sin()
    net.scale = net.scale * 0.9
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def after_function(net, h):
    x = h + 1
    out = Square.apply(x)  # victim
    x *= 3  # culprit
    return (out + x) / 8


def after_function_right(net, h):
    return ((h + 1) ** 2 + 3 * (h + 1)) / 8


def cloned_queue(net, h):
    out = h @ net.scale.clone().detach()  # victim
    net.scale[:2] = h[:2].detach()  # culprit
    return out


def cloned_queue_right(net, h):
    out = h @ net.scale
    net.scale = torch.cat([h[:2].detach(), net.scale[2:]])
    return out


def derived(net, h):
    out = h * (net.scale * 2)  # victim
    net.scale.mul_(0.5)  # culprit
    return out


def derived_right(net, h):
    out = h * (net.scale * 2)
    net.scale = net.scale * 0.5
    return out


CORRECT = {
    residual: residual_right,
    through_data: through_data_right,
    into_a_view: into_a_view_right,
    by_itself: by_itself_right,
    by_flag: by_flag_right,
    a_buffer: a_buffer_right,
    a_weight: a_weight_right,
    statistics: statistics_right,
    in_checkpoint: in_checkpoint_right,
    after_checkpoint: after_checkpoint_right,
    after_function: after_function_right,
    cloned_queue: cloned_queue_right,
    derived: derived_right,
}
