from pathlib import Path

from gradsafe_plugins.report.storage import read_report

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_the_demo_crashes_bare(python):
    result = python(DEMO)
    assert result.returncode == 1
    assert "modified by an inplace operation" in result.stderr


def test_under_gradsafe_it_trains_like_the_corrected_program(write, python, gradsafe, tmp_path):
    write("corrected.py", DEMO.read_text().replace("total += ", "total = total + "))

    result = gradsafe("run", "--report", "report.json", DEMO)

    assert result.returncode == 0, result.stderr
    assert result.stdout == python("corrected.py").stdout
    assert float(result.stdout.split()[-1]) > 0.8  # the last IoU
    (finding,) = read_report(tmp_path / "report.json").findings
    assert (finding.rule, finding.outcome) == ("saved-tensor-mutated", "repaired")
    assert finding.culprit.source.strip().startswith("total += ")
