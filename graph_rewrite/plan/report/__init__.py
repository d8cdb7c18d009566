"""A plan as one HTML page that needs no network."""

from __future__ import annotations

import base64
import hashlib
import html
import string
from pathlib import Path

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("scopes.js", "layout.js", "page.js")


def page(title: str, headline: str, verdict: str, plan_json: str, hints_json: str) -> str:
    script = "".join(map(_asset, _SCRIPTS))
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(title),
        headline=html.escape(headline),
        verdict=html.escape(verdict),
        # Without a "<", no name can close the element that holds the plan.
        plan=plan_json.replace("<", "\\u003c"),
        hints=hints_json.replace("<", "\\u003c"),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")
