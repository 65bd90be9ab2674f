"""Groups of options as absl flags, and flag files as people save them."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from absl import flags

from budget.errors import UsageError, shown
from budget.options import values
from budget.options.config import Options

MAX_FLAG_FILE_BYTES = 1 << 20
_NAME = re.compile(r"(?P<name>[^\s=]*)(?P<equals>\s*=)?")
_QUOTED = re.compile(
    r"""\s*(?:"(.*?)"|'(.*?)'|[\u201c\u201e](.*?)[\u201d\u201c]|\u2018(.*)\u2019)"""
)
_COMMENT = re.compile(r"\s(?:#|//)")
_SECOND_FLAG = re.compile(r"\s(?:--[A-Za-z]|-\w+=)")

_Group = TypeVar("_Group", bound=Options)


class _Parser(flags.ArgumentParser):
    def __init__(self, read: Callable[[object], object]) -> None:
        self._read = read

    def parse(self, argument: Any) -> Any:
        value = self._read(argument)
        # Anything richer stays as it was typed, so that absl can write it out again.
        return value if isinstance(value, int | float | str) else argument


def define(groups: Iterable[type[Options]], prefix: str, module_name: str) -> None:
    """Defines a flag for each option of `groups`, listed in the help of `module_name`."""
    fields = [field for group in groups for field in dataclasses.fields(group)]
    for field in fields:
        if prefix + field.name in flags.FLAGS:
            raise _clash(prefix + field.name)
    for field in fields:
        name, about = prefix + field.name, field.metadata
        flags.DEFINE(
            _Parser(about["read"]),
            name,
            field.default,
            f"{about['meaning']} Example: --{name}={about['example']}",
            serializer=flags.ArgumentSerializer(),
            flag_values=flags.FLAGS,
            module_name=module_name,
            allow_override=True,  # absl's own error would not name the cure, which `read` does.
            boolean=about["read"] is values.yes_or_no,
        )
    # absl reads a byte order mark as part of the first flag, keeps quotes, and has no setting
    # for either. FlagValues refuses new attributes, hence the write to its dictionary.
    vars(flags.FLAGS)["read_flags_from_files"] = lambda argv, force_gnu=True: expand(argv)


def read(group: type[_Group], prefix: str) -> _Group:
    """The parsed values of the flags that `define` made."""
    found = {field.name: flags.FLAGS[prefix + field.name] for field in dataclasses.fields(group)}
    for flag in found.values():
        if not isinstance(flag.parser, _Parser):
            raise _clash(flag.name)
    return group(**{name: flag.value for name, flag in found.items()})


def _clash(name: str) -> UsageError:
    return UsageError(
        f"The flag --{name} is already defined by this program. "
        'Keep both with tpu.define_flags(prefix="budget_").'
    )


def describe(group: type[Options]) -> Iterator[str]:
    """A line of help for each option of `group`."""
    for field in dataclasses.fields(group):
        usage = f"--{field.name}={field.metadata['example']}"
        default = "" if field.default is None else f" [{field.default}]"
        yield f"  {usage:<31}{field.metadata['meaning']}{default}"


def expand(arguments: Iterable[str], inside: Sequence[str] = ()) -> list[str]:
    """Replaces each `--flagfile` with the flags in that file."""
    expanded: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        name, equals, path = argument.partition("=")
        if name in ("--flagfile", "-flagfile"):
            path = os.path.expanduser(path if equals else next(rest, ""))
            if os.path.realpath(path) in inside:
                raise flags.Error(f"The flag file {path!r} includes itself.")
            expanded += expand(_read_flag_file(path), [*inside, os.path.realpath(path)])
        elif argument == "--":
            expanded += [argument, *rest]
        else:
            expanded.append(argument)
    return expanded


def _read_flag_file(path: str) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            content = file.read(MAX_FLAG_FILE_BYTES + 1)
    except OSError as error:
        raise flags.Error(f"Cannot read the flag file {path!r}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise flags.Error(f"The flag file {path!r} is not UTF-8. Save it as UTF-8.") from None
    if len(content) > MAX_FLAG_FILE_BYTES:
        raise flags.Error(f"The flag file {path!r} is over the limit of 1 MiB.")
    for number, line in enumerate(content.split("\n"), 1):
        if (line := line.strip()) and not line.startswith(("#", "//")):
            yield _flag_in(line, f"Line {number} of the flag file {path!r}")


def _flag_in(line: str, where: str) -> str:
    """Takes a line as a shell would: `--name value`, quotes, a last backslash and a comment."""
    flag = _NAME.match(line)
    assert flag
    quoted = _QUOTED.match(line, flag.end())
    rest = _COMMENT.split(line[(quoted or flag).end() :])[0].rstrip().removesuffix("\\").rstrip()
    if _SECOND_FLAG.search(rest) or (quoted and rest):
        raise flags.Error(
            f"{where}: expected one flag with one value, got {shown(line)}. Give each flag a line, "
            "and put quotes around all of a value or none of it."
        )
    value = "".join(quoted.groups("")) if quoted else rest.strip()
    return f"{flag['name']}={value}" if flag["equals"] or quoted or value else flag["name"]
