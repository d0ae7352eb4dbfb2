"""This package holds findings as data, shows them, stores them and judges them. Nothing in it imports torch.

session/ fills the `Report` of model.py. text.py, html.py, markdown.py and sarif.py show it, storage.py writes it and
parse.py reads it back. merge.py joins those of several processes, and gate.py and baseline.py decide if a run fails.
"""
