"""SQLite and dbm, which is behind `shelve`, open a database and the files beside it in native code."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from gradsafe_plugins.fix.scratch.changes import Layer
from gradsafe_plugins.fix.scratch.native import READ, UPDATE, place_for
from gradsafe_plugins.fix.scratch.stand_ins import StandIn, rebind

_URI_POSITION = 6  # among the arguments after the database


def install_sqlite(layer: Layer, sqlite3: Any) -> None:
    original = sqlite3.connect

    def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
        path, query = os.fsdecode(database), ""
        if path.startswith("file:") and (kwargs.get("uri") or any(args[_URI_POSITION:])):
            path, query = unquote(urlsplit(path).path), urlsplit(path).query
        if path in ("", ":memory:") or "mode=memory" in query:
            return original(database, *args, **kwargs)
        try:
            # A reader needs a copy too: it would leave journals beside a database in WAL mode.
            place = layer.for_writing(path, UPDATE)
            for journal in (os.path.realpath(path) + ending for ending in ("-wal", "-journal")):
                if os.path.exists(journal):
                    layer.for_writing(journal, UPDATE)
        except OSError:  # too large or read-only, like many a data set
            place, query = place_for(layer, os.path.abspath(path), READ), "mode=ro&immutable=1"
        return original(f"file://{quote(os.fsencode(place))}?{query}", *args[:_URI_POSITION], **{**kwargs, "uri": True})

    rebind([(original, StandIn(original, connect))])


def install_dbm(layer: Layer, endings: list[str], dbm: Any) -> None:
    """The library adds one or more of `endings` to the name that it is given."""
    original = dbm.open

    def open_database(file: Any, flag: str = "r", *args: Any) -> Any:
        name, flags = os.fsdecode(file), READ if flag.startswith("r") else UPDATE
        present = [ending for ending in endings if os.path.exists(name + ending)] or endings
        places = [place_for(layer, name + ending, flags) for ending in present]
        return original(places[0][: -len(present[0]) or None], flag, *args)

    rebind([(original, StandIn(original, open_database))])
