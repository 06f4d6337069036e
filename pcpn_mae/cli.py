"""Command lines: flags from the config classes, their help, and one-line errors."""

import argparse
import io
import logging
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from pcpn_mae.checkpoint import IS_INSTALLED, PROJECT_ROOT
from pcpn_mae.config import (
    FIELDS,
    SECTIONS,
    RunConfig,
    Settings,
    format_flag,
    get_options,
    validate_value,
)
from pcpn_mae.console import ConsoleHandler, format_value, print_result
from pcpn_mae.datasets import GENERATORS, LAYOUTS, Dataset
from pcpn_mae.errors import UserError, is_out_of_memory
from pcpn_mae.presets import FIRST_RUN, resolve_config

logger = logging.getLogger(__name__)

TRAIN_COMMANDS = {
    "pretrain": "Pre-train a backbone without labels.",
    "classify": "Train an object classifier.",
    "fewshot": "Train and evaluate a classifier on each few-shot fold.",
    "segment": "Train a segmenter, which labels every point.",
}
TRAIN_EPILOG = """Defaults are shown for base size, and for tiny size where they differ.
The data and the objective may change them; a run saves all its settings in config.json."""
EVAL_EPILOG = "Preprocessing defaults to the checkpoint's."


class ArgumentParser(argparse.ArgumentParser):
    """Returns only the flags that were given, so that presets can supply the others."""

    def __init__(self, **options: Any):
        super().__init__(
            **options,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")

    def add_config_flags(self, command: str, defaults: Settings, tiny_defaults: Settings) -> None:
        """Add the flags that `command` accepts, in one group for each config class."""
        options = get_options(command)
        for section in SECTIONS:
            group = self.add_argument_group(section.__doc__)
            for name in (field.name for field in fields(section) if field.name in options):
                option, value_type = options[name], type(FIELDS[name].default)
                arguments: dict[str, Any] = {}
                if value_type is bool:
                    arguments["action"] = argparse.BooleanOptionalAction
                elif option.choices:
                    arguments["choices"] = list(option.choices)
                else:
                    arguments["type"] = option.item_type or value_type
                    arguments["nargs"] = "+" if option.item_type else None
                    arguments["metavar"] = {int: "N", float: "X"}.get(arguments["type"])
                help = option.help
                if name in defaults and "(default" not in help:
                    help += format_default(defaults[name], tiny_defaults[name])
                help += "".join(f"; {key}: {text}" for key, text in option.choices.items() if text)
                group.add_argument(format_flag(name), help=help.replace("%", "%%"), **arguments)

    def parse_command(self, argv: list[str]) -> tuple[str, Settings]:
        """The command, and its validated flags and positional arguments."""
        arguments = vars(self.parse_args(argv))
        try:
            for name in arguments.keys() & FIELDS.keys():
                arguments[name] = validate_value(name, arguments[name], format_flag(name))
        except UserError as error:
            self.error(str(error))
        if "data" in arguments and arguments["data"] not in GENERATORS:
            arguments["data"] = str(Path(arguments["data"]).expanduser().absolute())
        return arguments.pop("command"), arguments


def format_default(base: object, tiny: object) -> str:
    def format_setting(value: object) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        return format_value(list(value) if isinstance(value, tuple) else value) or "none"

    suffix = f", tiny {format_setting(tiny)}" if tiny != base else ""
    return f" (default: {format_setting(base)}{suffix})"


def parse_train_args(argv: list[str] | None, description: str | None) -> tuple[str, Settings]:
    parser = ArgumentParser(description=description)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command, summary in TRAIN_COMMANDS.items():
        base, tiny = (
            resolve_config(command, {"size": size}, "pcpn").to_settings()
            for size in ("base", "tiny")
        )
        tiny |= {"size": "base"} | ({"epochs": 0} if tiny["steps"] else {})  # for display
        if command == "pretrain":  # the layout `pcpn` has the PCPN paper's batch size
            base["batch_size"] = resolve_config(command, {}, "pcpn-mixed").train.batch_size
        subparser = subparsers.add_parser(
            command, help=summary, description=summary, epilog=TRAIN_EPILOG
        )
        subparser.add_config_flags(command, base, tiny)
    return parser.parse_command((sys.argv[1:] if argv is None else argv) or FIRST_RUN.split())


def parse_eval_args(
    argv: list[str] | None,
    description: str | None,
    commands: Mapping[str, Callable[..., None]],
    figures: list[str],
) -> tuple[str, Settings, dict[str, Any]]:
    """The command, its flags, and its positional arguments."""
    parser = ArgumentParser(description=description)
    subparsers = parser.add_subparsers(dest="command", required=True)
    checkpoint_help = "a checkpoint, a run directory, or the name of shipped weights"
    for command, function in commands.items():
        subparser = subparsers.add_parser(
            command, help=function.__doc__, description=function.__doc__, epilog=EVAL_EPILOG
        )
        if command == "plot":
            subparser.add_argument("figure", choices=figures)
            subparser.add_argument("checkpoints", metavar="CKPT", nargs="*", help=checkpoint_help)
        else:
            subparser.add_argument("checkpoint", metavar="CKPT", help=checkpoint_help)
        if command in ("embed", "predict"):
            subparser.add_argument("files", metavar="FILE", nargs="+", help="files or directories")
        defaults = {name: FIELDS[name].default for name in ("precision", "device", "holdout")}
        subparser.add_config_flags(command, defaults, defaults)
    command, arguments = parser.parse_command(sys.argv[1:] if argv is None else argv)
    if command in ("score", "probe") and "data" not in arguments:
        parser.error(f"{command} needs --data")
    flags = {name: arguments.pop(name) for name in list(arguments) if name in FIELDS}
    return command, flags, arguments


@contextmanager
def configure_console() -> Iterator[None]:
    """Print logs and warnings as plain lines, and exit on a user's error without a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows redirects in a legacy encoding
            stream.reconfigure(errors="backslashreplace")
    package_logger, handler = logging.getLogger("pcpn_mae"), ConsoleHandler()
    package_logger.addHandler(handler)
    package_logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("warning: %s", message)
            yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit("error: out of memory; lower --batch-size or --points, or use another --device")
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(logging.NOTSET)


def format_command(script: str, *arguments: object) -> str:
    """A command line for this installation, quoted for a shell."""
    path = PROJECT_ROOT / f"{script}.py"
    program = ["python", path.name if Path.cwd() == PROJECT_ROOT else str(path)]
    return shlex.join([*([f"pcpn-{script}"] if IS_INSTALLED else program), *map(str, arguments)])


def report_run(config: RunConfig, dataset: Dataset, scores: Mapping[str, object]) -> None:
    """Print a finished run's scores, and a command to run next."""
    if scores:
        print_result(scores, config.runtime.json)
    else:
        logger.info("no score: there is no test cloud")
    run, data = config.runtime.out, config.data.data
    if config.task != "pretrain":
        flags = ["--up", config.preprocess.up or "z"]
        flags += ["--category", "Chair"] if dataset.categories else []
        command = format_command("eval", "predict", run, "YOUR_FILE", *flags)
    elif data in GENERATORS:
        command = format_command("train", "classify", "--init", run, "--data", "pcpn-solids")
    elif dataset.labelled_task:
        command = format_command("train", dataset.labelled_task, "--init", run, "--data", data)
    else:
        files = data if LAYOUTS[config.data.layout].is_user_data else "YOUR_FILE"
        command = format_command("eval", "embed", run, files)
    logger.info("next: %s", command)
