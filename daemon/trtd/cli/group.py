"""The `trtd` command. A subcommand's module is imported only when it is used."""

import contextlib
import gc
import importlib
import signal
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

import click

from trtd.base import console
from trtd.base.console import print_error
from trtd.base.errors import ConfigError, TrtdError, describe, did_you_mean
from trtd.cli.json_output import expect_json, print_json_error

# In the order of `--help`: under each heading, each command and its module.
GROUPS = {
    "Daily use": {
        "run": "run",
        "status": "status",
        "explain": "explain",
        "build": "build",
        "path": "path",
    },
    "Trying a model": {"inspect": "inspection", "compare": "compare", "check": "check"},
    "Versions": {
        "history": "versions",
        "accept": "operate",
        "rollback": "versions",
        "unpin": "versions",
    },
    "Builds": {
        "wait": "wait",
        "logs": "logs",
        "rebuild": "wait",
        "cancel": "operate",
        "pause": "operate",
        "resume": "operate",
    },
    "This host": {
        "install": "install",
        "reload": "operate",
        "doctor": "doctor",
        "selftest": "selftest",
        "audit": "operate",
        "gc": "operate",
    },
    "Several hosts": {
        "export": "archives",
        "import": "archives",
        "tuning": "tuning",
        "keygen": "keygen",
        "pool-worker": "pool_worker",
    },
}
_COMMANDS = {name: module for group in GROUPS.values() for name, module in group.items()}


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        column = max(map(len, _COMMANDS))
        room = formatter.width - column - 6
        for heading, names in GROUPS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{each.name:{column}}", each.get_short_help_str(room)) for each in commands]
                )

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        click.Command.format_options(self, ctx, formatter)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        try:
            members = vars(_load(f"trtd.cli.{_COMMANDS[name]}")).values()
        except ModuleNotFoundError as error:
            return _unavailable(name, error)
        return next(one for one in members if isinstance(one, click.Command) and one.name == name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and args[0][:1].isalpha() and not ctx.resilient_parsing:
            ctx.fail(f'No such command "{args[0]}".{did_you_mean(args[0], _COMMANDS)}')
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expect_json(ctx, args)
        with _failures_reported(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _failures_reported(ctx):
            return super().invoke(ctx)


@contextlib.contextmanager
def _failures_reported(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except TrtdError as error:
        _fail(ctx, str(error), error.exit_code)
    except ModuleNotFoundError as error:
        _fail(ctx, _not_installed(ctx.invoked_subcommand, error), ConfigError.exit_code)
    except (BrokenPipeError, click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
        raise  # Click ends these itself.
    except OSError as error:
        _fail(ctx, describe(error), 1)
    except click.ClickException as error:
        print_json_error(ctx, error.format_message())
        if not console.reads_stderr():
            raise
        print_error(error.format_message())
        ctx.exit(error.exit_code)
    except (KeyboardInterrupt, click.Abort, SystemExit):
        print_json_error(ctx, "Interrupted.")  # A command that came to its end has printed.
        raise
    except Exception as error:
        print_json_error(ctx, f"trtd met a bug: {error!r}. Report it, with its traceback.")
        raise


def _fail(ctx: click.Context, message: str, exit_code: int) -> NoReturn:
    print_error(message)
    print_json_error(ctx, message)
    ctx.exit(exit_code)


def _not_installed(command: str | None, error: ModuleNotFoundError) -> str:
    return (
        f"`trtd {command}` needs {error.name}, which is not installed. The light install, "
        "trtd-client, is for `status`, `path` and `wait`. For the rest, run `pip install .` in "
        "trtd's source, in another environment."
    )


def _unavailable(name: str, error: ModuleNotFoundError) -> click.Command:
    """So that `--help` still lists it, in the light install."""

    def refuse() -> None:
        raise ConfigError(_not_installed(name, error))

    return click.Command(
        name,
        {"ignore_unknown_options": True, "allow_extra_args": True},
        refuse,
        help="Needs the full install.",
    )


def _print_version(ctx: click.Context, param: click.Parameter, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        from importlib import metadata

        try:
            version = metadata.version("trtd")
        except metadata.PackageNotFoundError:
            version = metadata.version("trtd-client")
        click.echo(f"trtd {version}")
        ctx.exit()


def _load(module: str) -> ModuleType:
    # Imports make no garbage, yet looking for it among them would take a sixth of `trtd path`.
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="`trtd COMMAND --help` has a command's flags and an example. There, SEL is one or more "
    "MODEL[@PROFILE], and may be a glob or a model's file.\n\n"
    "\b\nExit codes: 0 good; 1 failed, stale, held or timed out;\n"
    "            2 bad usage or configuration; 3 no daemon is running.",
)
@click.option("--config", metavar="FILE", type=click.Path(), help="The configuration file.")
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and exit.",
)
def trtd(config: str | None) -> None:
    """Drop an ONNX file in a folder; get a TensorRT engine that stays right for this host.

    \b
    Example:
      trtd run --models ./models
    """
    if click.get_current_context().invoked_subcommand != "run":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # `main` blocked it.
