"""Time real requests through every interface, beside the peers; worst ratio first."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from bench.harness.shapes import SHAPES, add_model_or_shape, saved_shape
from bench.harness.suite import suite_parser
from bench.wide.cases import CASES, RequestWriter
from bench.wide.contenders import INTERFACES, ContenderConfig
from bench.wide.process import ContenderProcess
from bench.wide.race import Entrant, Race
from bench.wide.results import Results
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

    parser = suite_parser("bench.wide", __doc__, "--device", "--dtype", "--quantize", "--rounds")
    add_model_or_shape(parser)
    add = parser.add_argument
    add("--shapes", type=Path, metavar="FOLDER", help="keep a shape's weights here, to reuse or convert")
    add("--text", type=Path, help="plain text, or a JSON Lines file of cases; default: random words")
    add("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    add("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--gguf", type=Path, nargs="+", default=[], help="the same model, for llama.cpp")
    add("--url", type=named_url, action="append", default=[], metavar="NAME=URL", help="a further peer")
    add("--threads", type=int, default=torch.get_num_threads(), help="for each contender")
    add("--enough", type=float, default=10, help="seconds after which a contender repeats a case no more")
    add("--limit", type=float, default=60, help="the most seconds for a call")
    add("--memory", type=float, help="the most GB for a contender; default: half of what is free")
    add("--out", type=Path, default=Path("wide.json"), help="the contenders' output goes beside it, in .log")
    return parser.parse_args(arguments)


def entrants_of(args: argparse.Namespace, config: ContenderConfig, stack: ExitStack) -> list[Entrant]:
    """Our interfaces and the peers that the options ask for. `stack` stops their processes."""

    @cache
    def process(_name: str) -> ContenderProcess:
        stack.callback((new := ContenderProcess(config, args.out.with_suffix(".log"))).stop)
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
    text = f"text from {args.text.name}" if args.text else "random words"
    results = Results(
        model=", ".join([args.model, *(f"{name}={value}" for name, value in args.set)]),
        setting=f"{device}, {args.threads} threads, {precision}, {text}",
    )
    results.save(args.out)
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        if args.model in SHAPES:
            model = str(saved_shape(args.model, args.shapes or Path(scratch), **dict(args.set)))
        else:  # pass a folder, so that no cold start includes a call to the hub
            model = str(ModelFiles.find(args.model).source.folder)
        writer = RequestWriter(model, args.text)
        results.cases = {name: writer.size(CASES[name]) for name in args.cases}
        context = max(measured.longest for measured in results.cases.values()) + SPARE_TOKENS
        memory = int(1e9 * (args.memory or round(psutil.virtual_memory().available / 2e9, 1)))
        config = ContenderConfig(model, device, dtype, args.quantize, args.threads, context, memory, scratch)
        race = Race(writer, results, args.out, args.enough, args.limit)
        race.run(entrants_of(args, config, stack), args.rounds)
    results.save(args.out)
    results.print_tables()


if __name__ == "__main__":
    main()
