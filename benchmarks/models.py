"""Real architectures at their real depth and a tiny width, so that a step is nearly all Python and dispatch."""

import functools

import peft
import torch
import transformers
from torch import nn

TINY = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


class Training:
    """A model with its batch and optimizer. The optimizers take the paths that they take on CUDA."""

    def __init__(self, model, head, batch, device, sgd=False, ema=False):
        self.model, self.head = model.to(device).train(), head
        self.batch = {name: tensor.to(device) for name, tensor in batch.items()}
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.averages = [weight.detach().clone() for weight in self.weights] if ema else []
        if sgd:
            self.optimizer = torch.optim.SGD(self.weights, lr=1e-3, momentum=0.9, foreach=True)
        else:
            self.optimizer = torch.optim.AdamW(self.weights, lr=1e-4, fused=True)

    def step(self):
        self.model(**self.batch)["loss"].backward()
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for average, weight in zip(self.averages, self.weights):
            average.data.mul_(0.99).add_(weight.data, alpha=0.01)


def faulty_gate(head, inputs, logits):
    """The planted fault, as a forward hook of a model's head: sigmoid has saved `gate`."""
    gate = logits.sigmoid()
    gate += 0.5
    return logits * gate


def corrected_gate(head, inputs, logits):
    gate = logits.sigmoid()
    gate = gate + 0.5
    return logits * gate


class FusedNorm(torch.autograd.Function):
    """RMSNorm with a backward of its own, as the libraries of fused kernels have it."""

    @staticmethod
    def forward(ctx, hidden, weight):
        inverse_rms = hidden.square().mean(-1, keepdim=True).add_(1e-6).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return hidden * inverse_rms * weight

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, inverse_rms = ctx.saved_tensors
        normed, grad_normed = hidden * inverse_rms, grad * weight
        along = (grad_normed * normed).mean(-1, keepdim=True)
        return (grad_normed - normed * along).mul_(inverse_rms), (grad * normed).sum((0, 1))


def fused_norm(module, hidden):
    return FusedNorm.apply(hidden, module.weight)


def text_batch():
    tokens = torch.randint(TINY["vocab_size"], (2, 8))
    return {"input_ids": tokens, "labels": tokens}


def resnet50(device, times=1, ema=False):
    depths = [times * blocks for blocks in (3, 4, 6, 3)]
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=depths, num_labels=4)
    model = transformers.ResNetForImageClassification(config)
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = True  # torchvision's are
    batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.arange(2)}
    return Training(model, model.classifier, batch, device, sgd=True, ema=ema)


def bert(device, times=1):
    model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=12 * times, **TINY))
    return Training(model, model.cls, text_batch(), device)


def llama(device, times=1, lora=False, checkpoints=False, kernels=False):
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=32 * times, use_cache=False, **TINY)
    )
    head = model.lm_head
    if kernels:
        for norm in (module for module in model.modules() if isinstance(module, type(model.model.norm))):
            norm.forward = functools.partial(fused_norm, norm)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    return Training(model, head, text_batch(), device)


class CompiledMLP(nn.Module):
    """Each gradient is as large as the activation that backward frees for it, so one that lives on raises the peak."""

    def __init__(self, layers):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(layers)))
        self.blocks.compile(backend="aot_eager")

    def forward(self, rows):
        return {"loss": self.blocks(rows).square().mean()}


def compiled(device):
    torch.compiler.reset()  # each run compiles for itself, as a program would
    return Training(CompiledMLP(layers=12), None, {"rows": torch.randn(256, 256)}, device, sgd=True)


MODELS = {
    "resnet50": resnet50,
    "resnet50-ema": functools.partial(resnet50, ema=True),
    "bert": bert,
    "llama-lora": functools.partial(llama, lora=True),
    "llama-lora-checkpoints": functools.partial(llama, lora=True, checkpoints=True),
    "llama-kernels": functools.partial(llama, kernels=True),
}
