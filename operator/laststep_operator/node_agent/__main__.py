"""Turns the cloud's warnings about this machine into an annotation on its Node."""

import argparse
import asyncio
import contextlib
import os
import signal
from urllib.parse import urlsplit

import aiohttp
from kubernetes.config import ConfigException

from laststep_operator.node_agent.clouds import CLOUDS, Metadata
from laststep_operator.node_agent.node import OwnNode
from laststep_operator.node_agent.relay import Relay
from laststep_store import logs


def main() -> None:
    """Parses the command line, and runs the node agent until SIGTERM or SIGINT."""
    parser = argparse.ArgumentParser("python -m laststep_operator.node_agent", description=__doc__)
    parser.add_argument("--cloud", required=True, choices=CLOUDS)
    parser.add_argument(
        "--endpoint", type=url, help="the metadata service (default: the cloud's own address)"
    )
    options = parser.parse_args()
    name = os.environ.get("LASTSTEP_NODE_NAME")
    if not name:
        parser.error("LASTSTEP_NODE_NAME must name this machine's Node")
    try:
        node = OwnNode(name)
    except ConfigException as error:
        parser.error(f"no KUBECONFIG or service account to reach Kubernetes with: {error}")
    logs.configure("laststep_operator")
    logs.add_context_fields(lambda: {"node": name})
    asyncio.run(_serve(options.cloud, options.endpoint, node))


def url(text: str) -> str:
    """Returns a command-line argument after checking that it is an HTTP or HTTPS URL."""
    if urlsplit(text).scheme not in ("http", "https") or not urlsplit(text).hostname:
        raise argparse.ArgumentTypeError(f"must be an http:// or https:// URL, not {text!r}")
    return text


async def _serve(cloud_name: str, endpoint: str | None, node: OwnNode) -> None:
    cloud = CLOUDS[cloud_name]
    async with aiohttp.ClientSession() as session:
        sources = cloud(Metadata(session, endpoint or cloud.ENDPOINT)).event_sources()
        relay = asyncio.create_task(Relay(sources, node.edit_annotation).run())
        # The agent leaves its notices on the Node when it stops, because the likeliest reason for
        # stopping is the very event that they announce.
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, relay.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await relay


if __name__ == "__main__":
    main()
