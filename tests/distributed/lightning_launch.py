"""`lightning_launch.py STRATEGY`: Lightning starts the second rank itself. Writes what the parent process sees."""

import json
import sys
from pathlib import Path

from adapters.lightning_driver import NAMESPACES, fit, module_class
from distributed.worker import RankedPyramid

from gradsafe_plugins.lightning import GradSafeCallback

pl = sys.modules[NAMESPACES[-1]]


class Picklable(module_class(pl)):
    def setup(self, stage):
        # On CPU, Lightning 1.9's spawned ranks would all step the same shared memory.
        for parameter in self.parameters():
            parameter.data = parameter.data.clone()


if __name__ == "__main__":
    program, callback = RankedPyramid(faulty_ranks=(0, 1)), GradSafeCallback(check_iters=3, report_path="report.json")
    program.batches *= 2
    if fit(pl, program, [callback], Picklable, devices=2, strategy=sys.argv[1]).is_global_zero:
        result = {"weights": [each.tolist() for each in program.parameters()], "report": callback.report.to_dict()}
        Path("parent.json").write_text(json.dumps(result), encoding="utf-8")
