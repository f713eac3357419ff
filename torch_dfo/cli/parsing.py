"""Argument parsing and error reporting for all commands."""

from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from torch_dfo.studies.settings import StudyError


def expand_list_options(params: Sequence[Any], args: list[str]) -> list[str]:
    """Turn `--flag a b` into `--flag a --flag b`, for the list options among `params`."""
    list_flags = {flag for option in params if option.multiple for flag in option.opts}
    expanded: list[str] = []
    flag = ""
    for argument in args:
        if argument.startswith("--"):
            flag = argument.partition("=")[0]
        elif flag in list_flags and expanded[-1] != flag:
            expanded.append(flag)
        expanded.append(argument)
    return expanded


class StudyCommand(TyperCommand):
    """Lets a list option take several values at once."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, expand_list_options(self.params, args))


class StudyGroup(TyperGroup):
    """As StudyCommand, for a command with subcommands. Prints a StudyError as one message."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_subcommand = bool(args) and args[0] in self.commands
        ctx.meta["starts_with_subcommand"] = is_subcommand
        return super().parse_args(
            ctx, args if is_subcommand else expand_list_options(self.params, args)
        )

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in self.commands and not ctx.meta["starts_with_subcommand"]:
            ctx.fail(f"options go after {args[0]!r}, not before it")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except StudyError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(2) from None
