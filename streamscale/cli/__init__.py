"""The `streamscale` command: its entry points, and the exit status for each error."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from streamscale.cli.help import CommandGroup, LazyCommands
from streamscale.cli.printing import print_error
from streamscale.cli.signals import SignalHandler, report_signal
from streamscale.errors import OptionError, StreamscaleError, UnsupportedError
from streamscale.messages import use_command_flags
from streamscale.storage.location import remove_credentials
from streamscale.version import __version__

EXIT_FAILURE = 1
EXIT_USAGE = 2


# Each command imports its implementation lazily, so that `--help` and `show` start quickly.
@click.group(
    cls=CommandGroup,
    epilog="""
    streamscale scale train.parquet -o train_scaled.parquet --save houses.json
    streamscale transform houses.json new.parquet -o new_scaled.parquet
    streamscale scale --help
    """,
    commands=LazyCommands(
        scale="fitting:scale",
        fit="fitting:fit",
        transform="transforming:transform",
        inverse="transforming:inverse",
        show="inspection:show",
        update="fitting:update",
        merge="fitting:merge",
        check="inspection:check",
        report="inspection:report",
        export="export:export",
        compile="compiling:compile_kernels",
    ),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="streamscale", message="%(prog)s %(version)s")
def command_group() -> None:
    """Scale the features of datasets too big for memory.

    The methods include standardization, min-max scaling and robust scaling.
    """


def run(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default `sys.argv`, and return its exit status."""
    try:
        with use_command_flags():
            return command_group.main(arguments, "streamscale", standalone_mode=False) or 0
    except click.ClickException as error:
        _print_usage_error(error)
        return error.exit_code
    except click.Abort:
        return report_signal(signal.SIGINT)
    except (OptionError, UnsupportedError) as error:
        print_error(str(error))
        return EXIT_USAGE
    except (StreamscaleError, OSError) as error:  # standard output may be on a full disk too
        print_error(str(error))
        return EXIT_FAILURE
    except MemoryError:
        print_error("out of memory")
        return EXIT_FAILURE


def main() -> NoReturn:
    """Run the command as the main program, and exit the process."""
    _configure_process()
    signal_handler = SignalHandler()
    try:
        signal_handler.install_handlers()
        signal_handler.exit_process(run())
    except BaseException:  # an interrupted import or compilation raises unrelated exceptions
        if signal_handler.received_signal:
            signal_handler.exit_process(EXIT_FAILURE)
        raise


def _configure_process() -> None:
    # Starting OpenBLAS's threads, and garbage collection among numba's many objects, would each
    # take a tenth of a small job.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(1_000_000)
    if sys.platform == "linux" and os.uname().machine == "x86_64":  # where pyarrow has jemalloc
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "jemalloc")  # 50 MB less than mimalloc
        # Each jemalloc arena retains its own peak, and by default each thread has one.
        arena_count = (os.process_cpu_count() or 1) // 4 + 1
        os.environ.setdefault("JE_ARROW_MALLOC_CONF", f"narenas:{arena_count},muzzy_decay_ms:0")
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape names that the encoding cannot represent
        sys.stdout.reconfigure(errors="backslashreplace")


def _print_usage_error(error: click.ClickException) -> None:
    # click declares these attributes as final, so they are set through `vars`.
    if isinstance(error, click.NoSuchOption) and error.ctx:
        vars(error)["possibilities"] = _find_similar_flags(error.option_name, error.ctx.command)
    vars(error)["message"] = remove_credentials(error.message)
    error.show()


def _find_similar_flags(unknown_flag: str, command: click.Command) -> list[str]:
    """Return the flag that was probably meant. Click would suggest --exclude for --include."""
    from streamscale.options.synonyms import suggest_option

    flags = [flag for parameter in command.params for flag in parameter.opts if "--" in flag]
    flag_by_name = {flag.removeprefix("--").replace("-", "_"): flag for flag in flags}
    name = suggest_option(unknown_flag, flag_by_name)
    return [flag_by_name[name]] if name else []
