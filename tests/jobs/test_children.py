"""The processes that a program starts are checked, however it starts them, and the job gets one verdict."""

import json
import os
import signal
import sys

import pytest
from jobs.lesson import HEADLINE, Net, saved_in, train, weights_of

from gradsafe_plugins import Report, Settings
from gradsafe_plugins.explanations import explanation_of
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.report.storage import read_report, write_report

FAMILY = """
    import multiprocessing, os, subprocess, sys
    from jobs.lesson import train_alone

    def in_process(method, target, name):
        process = multiprocessing.get_context(method).Process(target=target, args=[name])
        process.start()
        return process

    def grandparent(name):
        in_process("fork", train_alone, name).join()

    if __name__ == "__main__":
        started = [in_process(method, train_alone, method) for method in ("fork", "spawn", "forkserver")]
        started.append(in_process("fork", grandparent, "grandchild"))
        if not os.fork():
            train_alone("os.fork")
            sys.exit()
        own_environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        code = "from jobs.lesson import train_alone; train_alone('subprocess')"
        subprocess.run([sys.executable, "-c", code], env=own_environment, check=True)
        train_alone("parent")  # Python joins the others at exit
"""


@pytest.fixture(scope="module")
def corrected():
    return weights_of(train(Net(faulty=False)))


def last_lines(output):
    return [
        line
        for line in output.splitlines()
        if line.startswith(("gradsafe:", "gradsafe (")) and "lighter checks go on" not in line
    ]


def test_the_fault_is_silent_in_stock_pytorch(corrected):
    assert weights_of(train(Net(faulty=True))) != corrected


def test_every_kind_of_child_is_repaired_under_one_verdict(
    corrected, write, gradsafe, tmp_path, tmp_path_factory, monkeypatch
):
    temporary = tmp_path_factory.mktemp("t")  # the fork server's socket needs a short path
    monkeypatch.setenv("TMPDIR", str(temporary))
    write("family.py", FAMILY)
    result = gradsafe("run", "--report", "r.json", "family.py")

    assert result.returncode == 0, result.stderr
    names = ["fork", "spawn", "forkserver", "grandchild", "os.fork", "subprocess", "parent"]
    assert saved_in(tmp_path) == dict.fromkeys(names, corrected)
    assert (result.stderr.count(HEADLINE), result.stderr.count("lighter checks go on")) == (1, 1)
    assert last_lines(result.stderr) == result.stderr.splitlines()[-1:]
    assert result.stderr.endswith(", in 7 processes; 1 error (1 repaired)\n")
    reports = [read_report(path) for path in tmp_path.glob("r*.json")]
    assert [(report.ended, report.findings[0].count) for report in reports] == [(True, 30)] * 7
    merged = gradsafe("report", "r.json").stdout
    assert merged.count(HEADLINE) == 1 and "in 30 iterations (20 by comparing values" in merged
    assert list(temporary.glob("gradsafe*")) == []


def test_loader_workers_start_no_checker_and_their_backward_is_a_blind_spot(write, gradsafe, tmp_path):
    write(
        "train.py",
        """
        import sys, torch

        class Probe(torch.utils.data.Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                torch.ones(1, requires_grad=True).exp().backward()
                checkers = sys.modules.get("gradsafe_plugins.session.checkers")
                return ["unloaded" if checkers is None else "idle" if checkers.lone_session() is None else "checking"]

        if __name__ == "__main__":
            for method in ("spawn", "fork"):
                loader = torch.utils.data.DataLoader(Probe(), None, num_workers=1, multiprocessing_context=method)
                print(*next(iter(loader)))
            print(*Probe()[0])
        """,
    )
    result = gradsafe("run", "--report", "r.json", "train.py")
    assert result.stdout.split() == ["unloaded", "idle", "checking"], result.stderr
    assert [path.name for path in tmp_path.glob("*.json")] == ["r.json"]
    (spot,) = read_report(tmp_path / "r.json").blind_spots
    assert "DataLoader" in spot
    assert result.stderr.splitlines() == last_lines(result.stderr) and "clean" not in result.stderr


def test_a_stop_that_a_child_swallows_fails_the_job_and_its_own_checker_joins(write, gradsafe, tmp_path):
    write(
        "train.py",
        """
        import multiprocessing
        from gradsafe_plugins import Checker, GradSafeError
        from jobs.lesson import train_alone

        def work():
            try:
                with Checker(on_violation="raise", report_path="own.json"):
                    train_alone("child")
            except GradSafeError:
                pass

        multiprocessing.get_context("fork").Process(target=work).start()
        """,
    )
    result = gradsafe("run", "--report", "r.json", "train.py")
    assert (result.returncode, result.stderr.count(HEADLINE)) == (1, 1), result.stderr
    assert last_lines(result.stderr)[0].endswith("the run was stopped")
    assert read_report(tmp_path / "own.json") == read_report(tmp_path / "r.json")


def test_a_script_that_replaces_itself_still_gives_the_verdict(write, gradsafe, tmp_path):
    write(
        "train.py",
        """
        import os, sys
        if not sys.argv[1:]:
            os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
        from jobs.lesson import train_alone
        if not os.fork():
            train_alone("child")
        os.wait()
        """,
    )
    result = gradsafe("run", "--on-violation", "raise", "train.py")
    assert result.returncode == 1
    assert [line.endswith("the run was stopped") for line in last_lines(result.stderr)] == [True]
    assert list((tmp_path / "tmp").glob("gradsafe*")) == []


def test_a_job_whose_folder_was_removed_is_not_clean(write, gradsafe):
    write("train.py", "import json, os, shutil; shutil.rmtree(json.loads(os.environ['GRADSAFE_JOB'])['folder'])")
    assert "1 blind spot (the job's temporary folder was removed" in gradsafe("run", "train.py").stderr


@pytest.mark.preloaded
def test_a_muted_childs_finding_is_shown_at_the_end_even_on_a_second_machine(write, gradsafe):
    write(
        "train.py",
        """
        import os, sys
        from jobs.lesson import train_alone
        if not os.fork():
            sys.stderr = open(os.devnull, "w")
            train_alone("child")
            sys.exit()
        os.wait()
        """,
    )
    result = gradsafe("run", "train.py", env={"RANK": "1", "WORLD_SIZE": "2"})
    assert result.stderr.count(HEADLINE) == 1
    assert result.stderr.endswith("in 1 of 2 ranks; 1 error (1 repaired)\n")


def test_ctrl_c_while_a_child_trains_ends_by_the_signal_and_is_stored_as_a_blind_spot(write, gradsafe, tmp_path):
    write(
        "train.py",
        """
        import multiprocessing
        from jobs.lesson import Net, train

        multiprocessing.get_context("fork").Process(target=train, args=[Net(faulty=False)]).start()
        log = open("log.txt", "w")
        log.write("unflushed")
        raise KeyboardInterrupt
        """,
    )
    result = gradsafe("run", "--report", "r.json", "train.py")
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith("no findings; 1 blind spot (the command ended with signal 2)\n")
    assert gradsafe("report", "r.json").stdout.splitlines()[-1] == result.stderr.splitlines()[-1]
    assert (tmp_path / "log.txt").read_text() == "unflushed"


def test_a_strict_verdict_at_exit_is_shown_once(write, gradsafe):
    write("train.py", explanation_of("optimizer-never-steps").wrong)
    result = gradsafe("exec", "--strict", "sh", "-c", f"{sys.executable} train.py & {sys.executable} train.py; wait")
    assert (result.returncode, result.stderr.count("[optimizer-never-steps]")) == (1, 1), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.preloaded
def test_children_with_one_report_path_keep_their_reports_and_leave_other_files_alone(write, gradsafe, tmp_path):
    write(
        "train.py",
        """
        import json, os
        from gradsafe_plugins import Checker
        from jobs.lesson import Net, train

        def reuse_descriptors(step):
            if step == 5:
                os.closerange(3, 64)
                logs.extend(open(f"{number}.log", "w") for number in range(20))

        logs = []
        for faulty in (True, False):
            if not os.fork():
                with Checker(report_path="own.json"):
                    train(Net(faulty), after_step=reuse_descriptors)
                for log in logs:
                    print("mine", file=log, flush=True)
                break
            os.wait()
            print(len(json.load(open("own.json"))["findings"]), flush=True)
        """,
    )
    result = gradsafe("run", "train.py")
    assert result.stdout.split() == ["1", "0"], result.stderr
    assert gradsafe("report", "own.json").stdout.count(HEADLINE) == 1
    assert {path.read_text() for path in tmp_path.glob("*.log")} == {"mine\n"}


def test_a_rank_removes_no_pipe_and_a_late_one_takes_no_earlier_ones_name(tmp_path):
    job = Job.open(Settings())
    os.mkfifo(tmp_path / "r.json")
    first = job.claim_name(tmp_path / "r.json", 0, Report())
    assert (tmp_path / "r.json").is_fifo()
    write_report(Report(job=job.name), first)
    job.close()
    assert job.claim_name(tmp_path / "r.json", 0, Report()) != first
    assert job.claim_name(tmp_path / "r.json", 1, Report()).name == "r.rank1.json"


@pytest.mark.preloaded
def test_a_killed_child_is_never_clean(write, gradsafe, tmp_path):
    write(
        "train.py",
        """
        import os
        from jobs.lesson import Net, train
        from gradsafe_plugins.report import storage

        storage._LONGEST_PAUSE = 0  # or the counts would lag
        storage.ReportFile.write_in_background = storage.ReportFile.write
        if not os.fork():
            train(Net(faulty=False), after_step=lambda step: step == 24 and os.kill(os.getpid(), 9))
        os.wait()
        """,
    )
    result = gradsafe("run", "--report", "r.json", "train.py")
    assert result.returncode == 0
    assert "25 iterations" in result.stderr and "no findings; 1 blind spot (a process was killed" in result.stderr
    assert read_report(tmp_path / "r.json").ended is False


def test_a_child_that_outlives_the_job_gives_its_own_verdict(corrected, write, gradsafe, tmp_path):
    write(
        "late.py",
        """
        import json, os, time
        while os.path.exists(json.loads(os.environ["GRADSAFE_JOB"])["folder"]):
            time.sleep(0.05)
        from jobs.lesson import train_alone
        train_alone("late")
        """,
    )
    result = gradsafe("exec", "sh", "-c", f"{sys.executable} late.py &")
    assert saved_in(tmp_path) == {"late": corrected}
    assert result.stderr.count(HEADLINE) == 1 and result.stderr.endswith("1 error (1 repaired)\n")


def test_a_finding_that_pytest_captured_is_shown_at_the_end(corrected, write, gradsafe, tmp_path):
    pytest.importorskip("xdist")
    write(
        "test_training.py",
        """
        import pytest
        from jobs.lesson import train_alone

        @pytest.mark.parametrize("name", "ab")
        def test_it(name):
            train_alone(name)
        """,
    )
    result = gradsafe("exec", sys.executable, "-m", "pytest", "-n", "2", "-pno:cacheprovider")
    assert result.returncode == 0, result.stdout
    assert saved_in(tmp_path) == {"a": corrected, "b": corrected}
    assert (result.stdout + result.stderr).count(HEADLINE) == 1


@pytest.mark.parametrize(("runner", "verdict"), [(["-m", "pytest"], "; clean\n"), ([], "early, with KeyError)\n")])
def test_only_an_uncaught_error_ends_a_child_early(runner, verdict, write, gradsafe):
    write(
        "test_it.py",
        """
        import pytest
        from jobs.lesson import Net, train

        @pytest.mark.xfail
        def test_it():
            train(Net(faulty=False))
            raise KeyError

        if __name__ == "__main__":
            test_it()
        """,
    )
    assert gradsafe("exec", sys.executable, *runner, "test_it.py").stderr.endswith(verdict)


def stored(folder, name, job, rank=None, world_size=None, backwards=1):
    report = {"schema": 1, "findings": [], "checked": {"iterations": backwards, "backwards": backwards}, "ended": True}
    (folder / name).write_text(json.dumps({**report, "job": job, "rank": rank, "world_size": world_size}))


def test_an_earlier_jobs_files_are_left_out_and_a_missing_rank_is_named(gradsafe, tmp_path):
    for rank in range(4):
        stored(tmp_path, f"r.rank{rank}.json", "1000-old", rank, 4, backwards=100)
        os.utime(tmp_path / f"r.rank{rank}.json", (2, 2))
    stored(tmp_path, "r.rank0.json", "5000-new", 0, 4)
    stored(tmp_path, "r.rank2.json", "5001-another-machine", 2, 4)
    stored(tmp_path, "r.rank0.copy.json", "5000-new", 1, 4)
    line = gradsafe("report", "r.json").stdout.splitlines()[-1]
    assert "in 1 iteration;" in line and "no findings; 1 blind spot (no report from 2 of 4 ranks)" in line
