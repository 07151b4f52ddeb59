"""`@freeride.task`, and a task's command line, read off its signature."""

import argparse
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from freeride.errors import FreeRideError

Function = TypeVar("Function", bound=Callable[..., Any])
_MARK = "__freeride_task__"


def task(function: Function) -> Function:
    """Marks a function as a side task. Its first parameter gets the context, the rest come from the command line."""
    if not inspect.signature(function).parameters:
        raise TypeError(f"{function.__name__}() needs a first parameter for the task's context")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__}() must not yield: loop over ctx.steps() instead")
    setattr(function, _MARK, True)
    return function


def is_task(candidate: object) -> bool:
    return getattr(candidate, _MARK, False) is True


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FreeRideError(f"{self.prog}: {message}; see `freeride run {self.prog} --help`")


def bind_arguments(function: Callable[..., Any], name: str, arguments: Sequence[str]) -> inspect.BoundArguments:
    """Binds every parameter; the context's is left as None."""
    signature = inspect.signature(function, eval_str=False)
    _context, *parameters = signature.parameters.values()
    parser = _Parser(
        prog=name,
        description=inspect.getdoc(function),
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parameters = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    for parameter in parameters:
        _add_argument(parser, parameter, _hint(function, parameter))
    given = vars(parser.parse_intermixed_args(arguments))

    bound = signature.bind_partial(None)
    for parameter in parameters:
        if parameter.name in given:
            bound.arguments[parameter.name] = given[parameter.name]
        elif given.get(_name_by_position(parameter)) is not None:
            bound.arguments[parameter.name] = given[_name_by_position(parameter)]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            parser.error(f"{_flag(parameter)} is required")
    bound.apply_defaults()
    return bound


def _flag(parameter: inspect.Parameter) -> str:
    return "--" + parameter.name.replace("_", "-")


def _name_by_position(parameter: inspect.Parameter) -> str:
    """A required flag may also be given by position. The parser keeps that form under a name that no parameter has."""
    return f"={parameter.name}"


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    hint = parameter.annotation
    if hint is parameter.empty:
        return str if parameter.default in (None, parameter.empty) else type(parameter.default)
    if isinstance(hint, str):
        # Hints are resolved one at a time, because the context's hint may name something that was never imported.
        holder = types.SimpleNamespace(__annotations__={"hint": hint})
        hint = typing.get_type_hints(holder, inspect.unwrap(function).__globals__)["hint"]
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return next(option for option in typing.get_args(hint) if option is not type(None))
    return hint


def _conversion(hint: Any) -> dict[str, Any]:
    """Returns the options that make argparse give a value of this type."""
    if typing.get_origin(hint) is Literal:
        return {"choices": typing.get_args(hint), "type": type(typing.get_args(hint)[0])}
    if hint is list or typing.get_origin(hint) is list:
        item_hints = typing.get_args(hint) or (str,)
        return {"nargs": "+", **_conversion(item_hints[0])}
    if hint is bool:
        return {"type": boolean}
    if hint is Any:
        return {"type": str}
    if isinstance(hint, type) and issubclass(hint, Path):
        return {"type": Path}
    return {"type": hint}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


def _add_argument(parser: argparse.ArgumentParser, parameter: inspect.Parameter, hint: Any) -> None:
    options = _conversion(hint)
    required = parameter.default is parameter.empty
    if parameter.kind is parameter.VAR_POSITIONAL:
        options["nargs"] = "*"
        parser.add_argument(parameter.name, **options)
    elif required and parameter.kind is not parameter.KEYWORD_ONLY:
        parser.add_argument(parameter.name, **options)
    else:
        note = "required" if required else f"default: {parameter.default}".replace("%", "%%")
        flags = dict.fromkeys([_flag(parameter), f"--{parameter.name}"])
        kind = {"action": argparse.BooleanOptionalAction} if hint is bool else options
        parser.add_argument(*flags, dest=parameter.name, default=argparse.SUPPRESS, help=note, **kind)
        if required and "nargs" not in options:
            name = _name_by_position(parameter)
            parser.add_argument(name, nargs="?", help=argparse.SUPPRESS, metavar=parameter.name, **options)
