"""A job that is ended by a signal leaves a current report, and handles the signal as it would without gradsafe."""

import signal

import pytest

from gradsafe_plugins.report.storage import read_report
from gradsafe_plugins.report.text import summary_line

PROGRAM = """
    import os, signal, sys
    handler = {handler}
    signal.signal(signal.SIGTERM, handler)
    import torch
    from gradsafe_plugins.report import storage
    storage._LONGEST_PAUSE = 0  # or the counts would lag
    start = storage.ReportFile.write_in_background
    storage.ReportFile.write_in_background = lambda file, report: (start(file, report), file.wait())

    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def train(iterations):
        for _ in range(iterations):
            h = model(torch.randn(8, 4)).tanh()
            h *= 2
            optimizer.zero_grad()
            h.sum().backward()
            optimizer.step()

    train(120)
    if not os.fork():
        torch.optim.SGD(model.parameters(), 0.001).step()
        sys.exit()
    os.wait()
    assert signal.getsignal(signal.SIGTERM) is handler
    os.kill(os.getpid(), signal.{name})
"""


@pytest.mark.parametrize(
    ("name", "handler", "status"),
    [
        ("SIGTERM", "signal.SIG_DFL", -signal.SIGTERM),
        ("SIGKILL", "signal.SIG_DFL", -signal.SIGKILL),
        ("SIGTERM", "lambda *_: sys.exit(7)", 7),
    ],
)
@pytest.mark.preloaded
def test_the_report_is_current_after_a_signal(name, handler, status, write, gradsafe, tmp_path):
    write("train.py", PROGRAM.format(name=name, handler=handler))
    result = gradsafe("run", "--report", "r.json", "train.py")
    assert result.returncode == status, result.stderr
    report = read_report(tmp_path / "r.json")
    assert (report.checked.total_iterations, report.checked.iterations) == (120, 20)
    assert [finding.count for finding in report.findings] == [120]
    assert report.ended is (status > 0)
    assert ("had not ended" in summary_line(report)) is (status < 0)
