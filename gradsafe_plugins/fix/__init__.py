"""This package is `gradsafe fix`: it derives source edits from findings, and runs each edit to check it.

One run of the user's program is called a trial (trial.py). cli/fix.py calls search.py, which goes through three steps:

1. reference.py runs the unedited program while the checker repairs it. This "repaired run" gives the findings, and
   the losses and gradients that a correct edit must reproduce.
2. candidates.py proposes edits for each finding, from the modules named *_edits.py. A "safe" edit changes only which
   memory backward reads. An "alternative" is shorter, but rests on an assumption about the program.
3. Each edit is run, and comparison.py judges its results.

runner.py starts every trial in a new process. There, worker.py has containment/ protect the user's files, and
recorder.py measures the run.
"""
