"""The command on programs that use the GPU."""

import pytest

PROGRAM = """
    import os, sys, torch
    from torch import nn

    def train():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).cuda()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(30):
            h = net(torch.randn(4, 3, 8, 8, device="cuda"))
            if "correct" in sys.argv:
                h = h + 1
            else:
                h += 1
            optimizer.zero_grad()
            h.square().mean().backward()
            optimizer.step()
        print("weights", [round(p.sum().item(), 4) for p in net.parameters()], flush=True)

    if "fork" in sys.argv:
        child = torch.multiprocessing.get_context("fork").Process(target=train)
        child.start()
        child.join()
        sys.exit(child.exitcode)
    train()
    """


def weights(process):
    assert process.returncode == 0, process.stderr
    (line,) = [line for line in process.stdout.splitlines() if line.startswith("weights")]
    return line


def test_run_repairs(write, python, gradsafe):
    path = write("train.py", PROGRAM)
    assert weights(gradsafe("run", path)) == weights(python(path, "correct"))


def test_a_forked_launch_can_use_the_gpu_and_is_repaired(write, python, gradsafe):
    path = write("train.py", PROGRAM)
    assert weights(gradsafe("run", path, "fork")) == weights(python(path, "correct"))


def test_gpus_can_be_chosen_after_torch_is_imported(write, gradsafe):
    program = "import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = ''\nprint(torch.cuda.is_available())"
    assert gradsafe("run", write("choose.py", program)).stdout.strip() == "False"


@pytest.mark.parametrize("forbidden", ["", "namespaces"])
def test_fix_uses_the_gpu_in_its_contained_runs(write, python, restricted, forbidden):
    path = write("train.py", PROGRAM.replace("torch.manual_seed(0)", "torch.backends.cudnn.benchmark = True"))
    correct = weights(python(write("seeded.py", PROGRAM), "correct"))
    done = restricted(forbidden, "fix", "--write", path)
    if "neither namespaces nor Landlock" in done.stderr:
        pytest.skip("this kernel cannot contain a run in that way")
    assert done.returncode == 0, done.stderr
    path.write_text(path.read_text().replace("torch.backends.cudnn.benchmark = True", "torch.manual_seed(0)"))
    assert weights(python(path)) == correct


EARLY_STEP = """
    import torch, torch.distributed as dist, torch.nn.functional as F
    from torch import nn

    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(64, 64, batch_first=True)
            self.attention = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)

        def forward(self, x):
            return self.attention(self.rnn(x)[0]).square().mean()

    dist.init_process_group("nccl", init_method="tcp://127.0.0.1:29617", rank=0, world_size=1)
    generator, critic = nn.parallel.DistributedDataParallel(nn.Linear(64, 64).cuda()), Critic().cuda()
    opt_g, opt_c = (torch.optim.Adam(net.parameters(), fused=True) for net in (generator, critic))
    for x in torch.utils.data.DataLoader(torch.randn(400, 13, 64), 4, num_workers=2, pin_memory=True):
        opt_g.zero_grad()
        opt_c.zero_grad()
        fake = generator(x.cuda())
        loss_c = critic(fake.detach())
        loss_g = -critic(fake)
        loss_c.backward()
        opt_c.step()
        loss_g.backward()
        opt_g.step()
    """


@pytest.mark.parametrize("forbidden", ["", "namespaces"])
def test_fix_with_nccl_workers_cudnn_and_a_fused_step(write, restricted, forbidden):
    done = restricted(forbidden, "fix", write("train.py", EARLY_STEP))
    if "neither namespaces nor Landlock" in done.stderr:
        pytest.skip("this kernel cannot contain a run in that way")
    assert done.returncode == 0 and "saved_tensors_hooks" in done.stdout, done.stderr
    assert "move the step after the backward" in done.stderr.partition("--pick N")[2], done.stderr


def test_fix_compiles_for_the_gpu(write, gradsafe):
    program = PROGRAM.replace("h = net(", "h = torch.compile(torch.tanh)(torch.compile(torch.sin)(net(").replace(
        '"cuda"))', '"cuda")))).exp()'
    )
    done = gradsafe("fix", write("train.py", program))
    assert done.returncode == 0 and "h = h + 1" in done.stdout.partition("-  ")[2], done.stderr
