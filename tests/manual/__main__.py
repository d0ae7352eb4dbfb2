"""Rewrites the manual's output blocks from real runs: `PYTHONPATH=tests python -m manual [PAGE ...]`.

Output that still matches is left as it is, and each `...` is kept. Read the diff, since a new failure is recorded too.
"""

import sys

from manual.pages import PAGES, ROOT, read
from manual.runner import run_page

for page in sys.argv[1:] or PAGES:
    text = run_page(page)
    print(f"{page}: {'unchanged' if text == read(page) else 'rewritten'}")
    (ROOT / page).write_text(text, encoding="utf-8")
