"""forkscore mcp: give an agent the tool `judge`."""

import os
import signal

from engine.cli.inputs import options


def mcp(model: options.Model = None, url: options.Url = None, *, loading: options.Loading) -> None:
    """Serve the MCP tool judge on standard input and output."""
    import asyncio

    from engine.harness.mcp import serve_stdio

    spec = options.spec_of(model, url)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # asyncio's own handler would wait for a line of input
    # An agent makes too few calls to repay building the fast path.
    asyncio.run(serve_stdio(lambda: loading.open(spec, tune=False).__enter__()))
    os._exit(0)  # a normal exit would wait for a download, or crash a thread that is inside torch
