"""Time real requests through every interface, beside the peers, and print the ratios, worst first."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from bench.shapes import SHAPES, add_changes, saved_shape
from bench.wide.cases import CASES
from bench.wide.contenders import INTERFACES, Setup
from bench.wide.process import Process
from bench.wide.race import Entrant, Requests, Rules, race
from bench.wide.results import Results
from bench.wide.tables import markdown
from engine.files import ModelFiles
from engine.loading.settings import Settings

PEERS = ["pipeline", "decider", "llama.cpp"]
SPARE_TOKENS = 256  # states of one case differ a little in length


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    def named_url(text: str) -> tuple[str, str]:
        name, url = text.split("=", 1)
        if "://" not in url:
            raise ValueError(text)
        return name, url

    parser = argparse.ArgumentParser(prog="python -m bench.wide", description=__doc__)
    add = parser.add_argument
    add("model", help=f"a hub id, a folder, or for random weights one of: {', '.join(SHAPES)}")
    add_changes(parser)
    add("--shapes", type=Path, metavar="FOLDER", help="keep a shape's weights here, to reuse or convert")
    add("--text", type=Path, help="plain text, or a JSON Lines file of cases; default: random words")
    add("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    add("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--gguf", type=Path, nargs="+", default=[], help="the same model, for llama.cpp")
    add("--url", type=named_url, action="append", default=[], metavar="NAME=URL", help="a further peer")
    add("--device", default="auto")
    add("--dtype", default="auto", help="of the engine and the pipeline")
    add("--quantize", help="of the engine")
    add("--tune", action=argparse.BooleanOptionalAction, default=True)
    add("--threads", type=int, default=torch.get_num_threads(), help="for each contender")
    add("--rounds", type=int, default=3)
    add("--enough", type=float, default=10, help="seconds after which a contender repeats a case no more")
    add("--limit", type=float, default=60, help="the most seconds for a call")
    add("--start-limit", type=float, default=600, help="the same, with the loading")
    add("--memory", type=float, help="the most GB for a contender; default: half of what is free")
    add("--out", type=Path, default=Path("wide.json"), help="the contenders' output goes beside it, in .log")
    return parser.parse_args(arguments)


def entrants_of(args: argparse.Namespace, setup: Setup, stack: ExitStack) -> list[Entrant]:
    @cache
    def process(_name: str) -> Process:
        stack.callback((new := Process(setup, args.out.with_suffix(".log"))).stop)
        return new

    peers: dict[str, tuple[str, ...]] = {name: (name,) for name in args.peers if name != "llama.cpp"}
    if "llama.cpp" in args.peers:
        peers |= {f"llama.cpp, {file.stem}": ("llama", str(file)) for file in args.gguf}
    peers |= {name: ("url", url) for name, url in args.url}
    entrants = [Entrant(name, (name,), process(INTERFACES[name]), is_peer=False) for name in args.interfaces]
    entrants += [Entrant(name, contender, process(f"peer {name}")) for name, contender in peers.items()]
    if "llama.cpp" in args.peers and not args.gguf:
        entrants.append(Entrant("llama.cpp", ("llama",), process("llama.cpp"), broken="needs --gguf"))
    return entrants


def main(arguments: Sequence[str] | None = None) -> None:
    args = parse(arguments)
    settings = Settings.resolve(args.device, args.dtype, quantize=args.quantize)
    device, dtype = str(settings.device), str(settings.dtype).removeprefix("torch.")
    precision = "+".join(filter(None, [dtype, args.quantize]))
    results = Results(
        model=", ".join([args.model, *(f"{name}={value}" for name, value in args.set)]),
        setting=f"{device}, {args.threads} threads, {precision}{'' if args.tune else ', untuned'}, "
        + (f"text from {args.text.name}" if args.text else "random words"),
    )
    results.save(args.out)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        if args.model in SHAPES:
            model = str(saved_shape(args.model, args.shapes or scratch, **dict(args.set)))
        else:  # a folder, so that nobody's start waits for the hub
            model = str(ModelFiles.find(args.model).source.folder)
        requests = Requests(model, args.text)
        cases = {name: requests.size(CASES[name]) for name in args.cases}
        context = max(measured.longest for measured in cases.values()) + SPARE_TOKENS
        memory = int(1e9 * (args.memory or round(psutil.virtual_memory().available / 2e9, 1)))
        setup = Setup(model, device, dtype, args.quantize, args.tune, args.threads, context, memory, scratch)
        entrants = entrants_of(args, setup, stack)
        rules = Rules(args.rounds, args.enough, args.limit, args.start_limit)
        # Small cases first, so that none is charged with memory that a larger one left behind.
        for name, measured in sorted(cases.items(), key=lambda item: (item[1].case.is_cold, item[1].flops)):
            results.cases[name] = measured
            if not measured.skipped and set(args.interfaces) & set(measured.case.interfaces):
                for who, timing in race(name, measured, entrants, requests, rules):
                    print(f"{name}, {who}: {timing}", file=sys.stderr)
                    results.save(args.out)
    results.save(args.out)
    print(markdown(results))


if __name__ == "__main__":
    main()
