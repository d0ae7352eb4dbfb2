"""The statements that random programs are made of. Every tensor that they name is 3 by 3."""

# {a} and {b} are any tensors, and {w} is a weight. With each, what it saves if everything requires grad.
SAVING = {
    "{a}.tanh()": ["result"],
    "{a}.sin()": ["a"],
    "{a}.softmax(0)": ["result"],
    "{a} * {b}": ["a", "b"],
    "{a} @ {b}": ["a", "b"],
    "{a} * {w}": ["a", "w"],
    "{a} @ {w}.t()": ["a", "w"],
    "{a}[1:].sin().sum(0) * {a}[:1].cos() + {b}": ["a"],
    "{a}[0] * {a}[2] + {b}": ["a"],
    "{a}[:, 1:2].expand(3, 3) * {w}": ["a", "w"],
    "torch.addmm({w}[1], {a}, {b})": ["a", "b"],
}
NOT_SAVING = ["{a} + {b}", "{a}.flip(0)", "{a} + {w}"]
VIEWS = ["{a}.t()", "{a}[:]", "{a}.view_as({a})"]
EXPANDED = "{a}[1].expand(3, 3)"

# By feature: functions of two tensors, each with the way in which its backward reads them unsaved.
KEEPERS = {
    "ctx": [("CtxProduct.apply", "ctx"), ("HalfSavedProduct.apply", "ctx")],
    "tensor-hook": [("gate_by_tensor_hook", "closure")],
    "node-hook": [("gate_by_node_hook", "closure")],
}

# By feature: what may run a block.
CHECKPOINT_CALLS = {
    "reentrant": "reentrant",
    "non-reentrant": "non_reentrant",
    "selective": "selective",
    "hand-written": "Recompute.apply",
}
HOOK_CALLS = {"under_identity_hooks": "saved", "under_cloning_hooks": "copied", "under_save_on_cpu": "saved"}
OFFLOADING_CALLS = ["under_offloading_hooks", "under_cloning_hooks", "under_save_on_cpu"]

# Operations inside a checkpoint that give other values when they run again. {n} counts their runs in this iteration.
DIFFERING = [
    "({a} * (1 + {n} / 4)).sin()",  # a counter
    "{a} * mask_number({n}, {a})",  # dropout that is drawn again
    "{a} @ (w0, w1)[{n} % 2]",  # a switched adapter
    "torch.cat([{a}] * ({n} + 1)).sin().sum(0) + {a}",  # a cache that grows
]

# Writes that autograd records.
RECORDED_WRITES = ["{a} += 0.5", "{a}[1:] *= 0.5", "{a}[:, 0] = 0.25", "{a}.neg_()", "{a}.tanh_()", "torch.relu_({a})"]
WRITES_WITH_OPERAND = ["{a}.add_({b}.clone())", "{a}.mul_({b}.cos())"]
METADATA_WRITES = ["{a}.t_()", "{a}.transpose_(0, 1)", "{a}.unsqueeze_(0).squeeze_(0)"]
# Writes that it does not record.
VERSIONED_WRITES = [
    "{a}.detach().mul_(0.5)",
    "{a}.detach()[2].add_(0.5)",
    "torch.neg({a}.detach(), out={a}.detach())",
    "torch._foreach_mul_([{a}.detach()], 0.5)",
]
DATA_WRITES = ["{a}.data.add_(0.5)", "{a}.data[2].sub_(0.5)", "{a}.data.mul_(0.8)"]
REBINDING_WRITE = "{a}.data = {a}.data * 0.5"
# This one moves the version, but goes around the Python methods that gradsafe wraps, as a C++ extension would.
UNWRAPPED_WRITE = "torch.Tensor.__base__.mul_({a}.detach(), 0.5)"
# These go around the wrappers and move no version either.
UNSEEN_WRITE = "torch.Tensor.__base__.mul_({a}.data, 0.5)"
POINTER_WRITE = "halve_through_pointer({a})"
NUMPY_WRITES = ["{a}.detach().numpy()[1:] *= 0.5", "{a}.detach().numpy().fill(0.25)"]

OPTIMIZERS = {
    "sgd": "torch.optim.SGD([{w}], lr=0.2)",
    "momentum": "torch.optim.SGD([{w}], lr=0.2, momentum=0.5)",
    "foreach": "torch.optim.SGD([{w}], lr=0.2, foreach=True)",
    "fused": "torch.optim.SGD([{w}], lr=0.2, fused=True)",
    "data-step": "DataSGD([{w}], lr=0.2)",
}
UPDATES_BY_HAND = [
    "{w}.detach().sub_({w}.grad, alpha=0.2)",
    "{w}.data -= 0.2 * {w}.grad",
    "{w}.data = {w}.data - 0.2 * {w}.grad",
]
WEIGHT_LAYOUTS = ["separate", "separate", "separate", "flat_with_one_version", "flat_with_own_versions"]
