"""The command on programs that use the GPU."""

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
