"""The modes and options, checked once and the same for every entry point."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from typing import Any, Iterable, Mapping

from castwise.base import files, notices
from castwise.base.spelling import nearest, suggestion
from castwise.graph_rewrite.analysis.shapes import inputs
from castwise.graph_rewrite.devices import device
from castwise.graph_rewrite.policy import Policy, ascend_files, op_names

from .findings import Findings
from .table import FILE_KEYS, KEYS, MODES, STAGES, V2_MODES, Mode

# Keys of a config entry that only castwise writes.
_PRIVATE_KEYS = ("_scopes", "_quiet", "_claims", "_sets_xla")
_SCOPES_KEY, _QUIET_KEY, _CLAIMS_KEY, SETS_XLA_KEY = _PRIVATE_KEYS
# The value of the last, if only the mode has asked for clusters.
UNASKED = b"unasked"
_SWITCH = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}
_AS_TEXT = {True: "on", False: "off", None: None}
_SWITCHES = ("xla", "verify", "check_finite")
_MODE_KEYS = ("precision_mode", "precision_mode_v2")


@dataclass(frozen=True)
class Options:
    # None where a hand-written config entry names no mode.
    precision_mode: str | None = "auto"
    policy: Policy = field(default_factory=Policy)
    target: str | None = None
    # If any are given, only ops in these name scopes, and their gradients, are lowered. See graph/scopes.py.
    scopes: tuple[str, ...] = ()
    input_shapes: inputs.InputShapes = ()
    # Whether the user has set a memory limit, and so wants memory saved even at the cost of speed.
    limits_memory: bool = False
    skip_stages: tuple[str, ...] = ()
    # For a graph that is written to a file, the type that its weights are stored in.
    stored_weights: str | None = None
    # Whether a config entry's plans go unannounced.
    quiet: bool = False
    # Whether XLA's auto-clustering compiles the graph. None leaves that to the entry point.
    xla: bool | None = None
    # False if the mode is only the default.
    names_mode: bool = True
    # Whether the ops in scope are marked, so that no later pass changes them.
    claims: bool = False
    check_finite: bool | None = None
    # Whether the config has auto-clustering on, and yet no op may be clustered.
    bars_clusters: bool = False
    verify: bool | None = None
    # None where nothing can be measured.
    findings: Findings | None = None

    @property
    def verifies(self) -> bool:
        """Whether the run-time check applies. It would cure what `check_finite` is meant to show."""
        return not self.mode.forced and (not self.check_finite if self.verify is None else self.verify)

    @property
    def mode(self) -> Mode:
        return MODES[self.precision_mode] if self.precision_mode else Mode()

    def dtype_on(self, where: device.Device) -> str | None:
        return next(iter(where.fast), None) if self.mode.automatic else self.mode.dtype

    def sizes(self, function: str = "") -> inputs.Inputs:
        """The sizes to plan a graph, or the function of this name, for."""
        observed = self.findings.shapes_in(function) if self.findings else None
        return inputs.Inputs(self.input_shapes, measured=self.policy.shapes, observed=observed)

    def write_to(self, parameter_map: Any) -> None:
        """Fills a config entry. Rule files go in by content, so they are read and checked only once."""
        texts = {
            "precision_mode": self.precision_mode,
            "policy": self.policy and self.policy.to_json(),
            "target": self.target,
            "input_shapes": self.input_shapes and json.dumps(dict(self.input_shapes)),
            "skip_stages": self.skip_stages and ",".join(self.skip_stages),
            "xla": _AS_TEXT[self.xla],
            "verify": _AS_TEXT[self.verify],
            "check_finite": _AS_TEXT[self.check_finite],
            _SCOPES_KEY: self.scopes and json.dumps(self.scopes),
            _QUIET_KEY: self.quiet and "yes",
            _CLAIMS_KEY: self.claims and "yes",
        }
        for key, text in texts.items():
            if isinstance(text, str):
                parameter_map[key].s = text.encode()


def from_keywords(keywords: Mapping[str, Any]) -> Options:
    """The options among an entry point's arguments. The mode is `auto` unless one is given."""
    return _checked(
        {key: keywords[key] for key in KEYS if keywords.get(key) is not None}, default_mode="auto"
    )


def from_adapter(settings: Mapping[str, Any]) -> Options:
    """Options as Ascend's config objects hold them: an empty one is not set, and no mode means no change."""
    return _checked(
        {key: value for key, value in settings.items() if value or (key in _SWITCHES and value is False)},
        default_mode=None,
    )


def from_parameter_map(parameter_map: Mapping[str, Any]) -> Options:
    """Options as a `custom_optimizers` entry holds them, among keys for other hardware."""
    given: dict[str, Any] = {}
    foreign = []
    for key in sorted(parameter_map):
        value = parameter_map[key]
        if key in (*KEYS, *_PRIVATE_KEYS):
            if value.WhichOneof("value") not in ("s", None):
                raise TypeError(
                    f"parameter_map[{key!r}] must be a string, set with `.s = b'...'`, "
                    f"not with `.{value.WhichOneof('value')}`"
                )
            # Merely reading a key of a protobuf map creates it, with no value.
            if value.HasField("s"):
                given[key] = os.fsdecode(value.s)
        elif misspelt(key):
            notices.warn_once(f"ignoring the unknown parameter_map key {key!r}{suggestion(key, KEYS)}")
        else:
            foreign.append(key)
    if foreign:
        notices.warn_once(f"ignoring parameter_map keys that concern other hardware: {', '.join(foreign)}")
    return _checked(given, default_mode=None)


def clusters_unasked(parameter_map: Mapping[str, Any]) -> bool:
    return SETS_XLA_KEY in parameter_map and parameter_map[SETS_XLA_KEY].s == UNASKED


def misspelt(key: str) -> bool:
    """Whether a key that is not ours was most likely meant to be."""
    # Ascend has real settings of these names.
    return key not in ("op_precision_mode", "input_shape") and nearest(key, KEYS, cutoff=0.8) is not None


def _checked(given: Mapping[str, Any], default_mode: str | None) -> Options:
    own = _own_policy(given.get("policy", Policy()))
    given = {**_saved_options(own, given), **given}
    for key in (*_MODE_KEYS, "target"):
        if not isinstance(given.get(key, ""), str):
            raise TypeError(f"{key} must be a string, not {given[key]!r}")
    if "target" in given:
        device.describe(given["target"])
    named = _mode(given)
    mode = named or default_mode
    return Options(
        mode,
        _policy(given, mode, dataclasses.replace(own, options={})),
        given.get("target"),
        tuple(json.loads(given.get(_SCOPES_KEY, "[]"))),
        input_shapes=inputs.checked(given.get("input_shapes", {})),
        skip_stages=_stages(given.get("skip_stages", ())),
        quiet=_QUIET_KEY in given,
        xla=_switch("xla", given),
        names_mode=named is not None,
        claims=_CLAIMS_KEY in given,
        check_finite=_switch("check_finite", given),
        verify=_switch("verify", given),
    )


def _saved_options(policy: Policy, given: Mapping[str, Any]) -> dict[str, Any]:
    known = [key for key in KEYS if key not in FILE_KEYS]
    for key in (key for key in policy.options if key not in known):
        raise ValueError(f"a policy's options are {', '.join(known)}, not {key!r}{suggestion(key, known)}")
    overridden = _MODE_KEYS if any(key in given for key in _MODE_KEYS) else ()
    return {
        key: value for key, value in policy.options.items() if key not in overridden and value is not None
    }


def _switch(key: str, given: Mapping[str, Any]) -> bool | None:
    if key not in given:
        return None
    option = given[key]
    if str(option).lower() not in _SWITCH:
        raise ValueError(f"{key} must be True or False, or as text on or off, not {option!r}")
    return _SWITCH[str(option).lower()]


def _stages(option: Any) -> tuple[str, ...]:
    names = option.replace(",", " ").split() if isinstance(option, str) else option
    if isinstance(names, (bytes, Mapping)) or not isinstance(names, Iterable):
        raise TypeError(f"skip_stages must list names of stages, not {option!r}")
    names = list(names)
    for name in (name for name in names if name not in STAGES):
        hint = suggestion(str(name), STAGES)
        raise ValueError(f"unknown stage {name!r} in skip_stages. Stages: {', '.join(STAGES)}{hint}")
    return tuple(name for name in STAGES if name in names)


def _mode(given: Mapping[str, Any]) -> str | None:
    if "precision_mode" in given and "precision_mode_v2" in given:
        raise ValueError("precision_mode and precision_mode_v2 conflict: set only one of them")
    for key, valid in (("precision_mode", MODES), ("precision_mode_v2", V2_MODES)):
        if key in given:
            name = given[key]
            # Keras users reach for "mixed_float16" first, so either key takes those names.
            if name in valid or name in V2_MODES:
                return str(V2_MODES.get(name, name))
            raise ValueError(
                f"unknown {key} {name!r}. Valid modes: {', '.join(valid)}{suggestion(name, valid)}"
            )
    return None


def _policy(given: Mapping[str, Any], mode: str | None, own: Policy) -> Policy:
    """The rules of all three options in one policy, the weakest first."""
    policy = Policy()
    mixlist, dtypes = _path(given, "modify_mixlist"), _path(given, "customize_dtypes")
    if mixlist:
        if not (mode and MODES[mode].uses_lists):
            raise ValueError(
                "modify_mixlist needs a mixed precision_mode, such as allow_mix_precision, but "
                + (f"the mode is {mode}" if mode else "none is set")
            )
        policy = ascend_files.read_mixlist(mixlist)
    if dtypes:
        policy = policy.merged(ascend_files.read_dtypes(dtypes))
    for op, rule in own.ops.items():
        op_names.warn_if_unknown(op, rule.source)
    return policy.merged(own)


def _path(given: Mapping[str, Any], key: str) -> str:
    """Empty if the option is not set. Scripts often pass on a flag whose default is the empty string."""
    path = given.get(key, "")
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"{key} must be a file's path, not {path!r}")
    return os.fsdecode(path)


def _own_policy(policy: Any) -> Policy:
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str) and policy.lstrip().startswith("{"):
        return Policy.from_document(files.parse_json5(policy, "policy"), "policy")
    if isinstance(policy, (str, os.PathLike)):
        return Policy.load(policy)
    if isinstance(policy, dict):
        return Policy.from_document(policy, "policy")
    raise TypeError(f"policy must be a castwise.Policy, a dict or a file's path, not {policy!r}")
