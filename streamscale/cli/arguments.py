"""The preparation and validation of arguments that several commands share."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import click

from streamscale.errors import OptionError
from streamscale.messages import get_logger
from streamscale.storage.location import Location


def configure_logging() -> None:
    """Print the package's log messages, from level INFO up, to standard error."""
    import logging

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("streamscale: %(message)s"))
    logger = get_logger()
    logger.setLevel(logging.INFO)
    logger.handlers = [handler]


def prepare_job(flag_values: Mapping[str, Any]) -> dict[str, Any]:
    """Configure logging, and return `flag_values` as keyword arguments of the Python API.

    The address in `--cluster` becomes an `executor`, which stays connected until the command ends.
    """
    configure_logging()
    arguments = dict(flag_values)
    if cluster_address := arguments.pop("cluster"):
        from streamscale import jobs

        connection = jobs.connect_cluster(cluster_address)
        arguments["executor"] = click.get_current_context().with_resource(connection)
    return arguments


def validate_output_excludes_scalers(output: str, scaler_paths: Iterable[str]) -> None:
    """Reject an `output` that is one of the input `scaler_paths`, or a directory above one."""
    output_location = Location.parse(output).resolve_links()
    for scaler_location in map(Location.parse, scaler_paths):
        if output_location.contains_location(scaler_location.resolve_links()):
            raise OptionError(
                f"the output would replace {scaler_location}; an input is never written to, so "
                "choose another --output"
            )
