"""Stand-ins for names that castwise lacks. Scripts import many that they never use, so only use raises."""

from __future__ import annotations

from typing import Any, NoReturn


def lacking(name: str, advice: str) -> Any:
    """A class that raises when it is called or subclassed."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"castwise does not supply {name}: {advice}")

    return type(name, (), {"__new__": refuse, "__init_subclass__": classmethod(refuse), "__doc__": advice})
