"""Reads the command line of `tokenloom serve` and its `--config` file, as vLLM reads its own.

Both become one mapping of flags. `vllm_flags.py` translates that, and typer gets only our own.
"""

import json
import os
import re
from collections import deque
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml
from typer.core import TyperCommand

from tokenloom.cli.serve import vllm_flags
from tokenloom.cli.serve.vllm_flags import Flags, as_flag, json_object
from tokenloom.cli.terminal import note
from tokenloom.engine.errors import ConfigError, quoted, unknown_name

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)([kmgtKMGT])")  # 1k is 1,000, and 1K is 1,024.
_SIZE_ENDINGS = "_len", "_tokens", "_bytes"  # of the flags that take one
_ALIAS_OR_TAG = re.compile(r"""(alias|anchor|tag|handle) ['"].*""")  # It may be a key.
_CLUSTER_KEYS = "applications", "autoscaling", "models", "prefill", "router"


class ServeCommand(TyperCommand):
    """Rewrites the arguments before typer parses them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args or "-h" in args:
            return super().parse_args(ctx, ["--help"])
        reader = FlagReader(self.params)
        flags, variables, ignored = vllm_flags.translated(reader.read(args))
        if ignored:
            note(f"These flags of vLLM have no effect here: {', '.join(ignored)}")
        os.environ.update(variables)
        return super().parse_args(ctx, reader.arguments(flags))


class FlagReader:
    """Knows each flag's spellings, and how many values it takes."""

    def __init__(self, parameters: list[Any]) -> None:
        options = [one for one in parameters if one.param_type_name == "option"]
        self._names = {name: name for name in ("model", *vllm_flags.NAMES)} | vllm_flags.RENAMED
        self._switches = set(filter(vllm_flags.is_switch, vllm_flags.NAMES))
        self._lists = vllm_flags.LISTS | {one.name for one in options if one.multiple}
        for option in options:
            self._names |= {_key(spelling): option.name for spelling in option.opts}
            if option.is_flag:
                self._switches.add(option.name)

    def read(self, arguments: list[str]) -> Flags:
        """Return the flags of the command line, over those of its config file."""
        flags, last_listed = self._read_line(deque(arguments))
        if "config" in flags:
            flags = self._read_file(flags.pop("config")) | flags
        if "model" not in flags and last_listed:  # A list took the model as one more value.
            name, at = last_listed
            flags["model"] = flags[name].pop(at)
        return flags

    def arguments(self, flags: Flags) -> list[str]:
        """Write our own flags as typer takes them."""
        written = []
        for name, value in flags.items():
            for one in value if name in self._lists and isinstance(value, list) else [value]:
                if isinstance(one, bool):
                    written.append(as_flag(name if one else f"no_{name}"))
                elif name != "model":
                    text = one if isinstance(one, str) else json.dumps(one, default=str)
                    text = _in_digits(text) if name.endswith(_SIZE_ENDINGS) else text
                    written.append(f"{as_flag(name)}={text}")
        return [*written, "--", flags["model"]] if "model" in flags else written

    def _read_line(self, words: deque[str]) -> tuple[Flags, tuple[str, int] | None]:
        """Return the flags, and the place of the last word that a list took after its first."""
        flags: Flags = {}
        last_listed = None
        while words:
            if (word := words.popleft()) == "--":
                continue
            if not word.startswith("-"):
                if "model" in flags:
                    # The word is not shown, since it may be a part of a key.
                    raise ConfigError(f"{quoted(flags['model'])} is the model, and another follows")
                flags["model"] = word
                continue
            spelling, equals, text = re.sub(r"^-O(?=[0-9])", "-O=", word).partition("=")
            name, negated = self._find(spelling)
            if name in self._switches:
                if equals or (words and words[0].lower() in ("true", "false")):
                    off = as_flag("no_" + _key(spelling).removeprefix("no_"))
                    raise ConfigError(f"{spelling} takes no value; to turn it off, give {off}")
                flags[name] = not negated
                continue
            if not equals and (not words or words[0].startswith("--")):
                raise ConfigError(f"{spelling} needs a value")
            value = text if equals else words.popleft()
            if name not in self._lists:
                _put(flags, name, value)
                continue
            flags.setdefault(name, []).append(value)
            while not equals and words and not words[0].startswith("-"):
                last_listed = name, len(flags[name])
                flags[name].append(words.popleft())
        return flags, last_listed

    def _read_file(self, path: str) -> Flags:
        """Read YAML whose keys are flags. Its values stay text, so that `1.10` is not `1.1`."""
        flags: Flags = {}
        try:
            loader = yaml.SafeLoader(Path(path).expanduser().read_bytes())
            root = loader.get_single_node() or yaml.MappingNode("", [])
            if not isinstance(root, yaml.MappingNode):
                raise ConfigError(f"{path} must hold a mapping of flags, such as `port: 8000`")
            lines: dict[str, int] = {}
            for key, node in root.value:
                line = key.start_mark.line + 1
                try:
                    name, negated = self._find(str(key.value).strip())
                    if name == "config" or lines.setdefault(name, line) != line:
                        raise ConfigError(f"{as_flag(name)} has been given already")
                    if (value := self._value(loader, name, node)) not in (None, []):
                        _put(flags, name, not value if negated else value)
                except ValueError as error:  # ConfigError is one, and so is an impossible date.
                    raise ConfigError(f"{path}, line {line}: {error}") from None
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:  # Its own message quotes the line, with any key.
            line = error.problem_mark.line + 1
            problem = _ALIAS_OR_TAG.sub(r"\1; put quotes around the value", error.problem)
            raise ConfigError(f"{path}, line {line}: this is not YAML: {problem}") from None
        except yaml.YAMLError as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"{path} is not YAML in UTF-8 or UTF-16: {reason}") from None
        return flags

    def _value(self, loader: Any, name: str, node: Any) -> Any:
        def as_written(node: Any) -> Any:
            is_text = isinstance(node, yaml.ScalarNode)
            return node.value if is_text else loader.construct_object(node, deep=True)

        if node.tag.endswith(":null"):
            return None
        if name in self._switches:
            if (switch := loader.bool_values.get(str(node.value).lower())) is None:
                raise ConfigError(f"{as_flag(name)} must be true or false")
            return switch
        if name in self._lists:
            return [*map(as_written, node.value if isinstance(node, yaml.SequenceNode) else [node])]
        if name == "tenants" and not isinstance(node, yaml.ScalarNode):
            raise ConfigError("tenants takes the path of a file; put the list in one")
        if name not in vllm_flags.NAMES and isinstance(node, yaml.SequenceNode):
            raise ConfigError(f"{as_flag(name)} takes one value, not a list")
        if name == "model" and not isinstance(node, yaml.ScalarNode):
            raise ConfigError("model must be a Hugging Face name or a folder")
        return as_written(node)

    def _find(self, spelling: str) -> tuple[str, bool]:
        """Return a flag's own name, with any dotted keys, and whether it began with `no`."""
        head, dot, keys = spelling.partition(".")
        if name := self._names.get(key := _key(head)):
            if not dot or name not in self._switches | self._lists:
                return name + dot + keys, False
        elif (name := self._names.get(key.removeprefix("no_"), "")) in self._switches:
            return name, True
        if key in _CLUSTER_KEYS:
            raise ConfigError(f"{key} is for `serve deploy` on a Ray cluster: see docs/cluster.md")
        known = [as_flag(name)[2:] for name in self._names]
        raise ConfigError(unknown_name("flag", spelling.lstrip("-").replace("_", "-"), known))


def _key(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def _put(flags: Flags, path: str, value: Any) -> None:
    """Set a flag or, if the path has dots, an entry of its JSON value."""
    *parents, last = path.split(".")
    if parents and isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    elif isinstance(flags.get(last), dict) and not parents:  # Dotted keys came first.
        value = json_object(last, value) | flags[last]
    for name in parents:
        flags[name] = json_object(parents[0], flags.get(name, {}))
        flags = flags[name]
    flags[last] = value


def _in_digits(text: str) -> str:
    if not (size := _SIZE.fullmatch(text)):
        return text
    base, power = 1024 if size[2].isupper() else 1000, "kmgt".index(size[2].lower()) + 1
    return str(int(Decimal(size[1]) * base**power))
