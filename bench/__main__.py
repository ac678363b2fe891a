"""Time the engine beside its peers on random tokens, interleaved, and print the ratios."""

import ast
from contextlib import ExitStack
from pathlib import Path

import torch

from bench.harness.compare import contenders, describe, load_pair, race
from bench.harness.floor import Floor
from bench.harness.options import suite_parser
from bench.harness.shapes import add_model_or_shape
from bench.harness.workloads import WORKLOADS, Workload
from bench.peers.llama_server import llama_server


def other_suites() -> dict[str, str]:
    """The first line of each suite's docstring, by module. The files are read, not imported."""
    here = Path(__file__).parent
    files = {file.stem: file for file in here.glob("[a-z]*.py")}
    files |= {file.parent.name: file for file in here.glob("*/__main__.py")}
    docs = {name: ast.get_docstring(ast.parse(file.read_bytes())) or "" for name, file in files.items()}
    return {f"bench.{name}": docs[name].splitlines()[0] for name in sorted(docs)}


def main() -> None:
    parser = suite_parser("bench", __doc__, "--device", "--dtype", "--rounds")
    listed = "".join(f"  {module:<20}{summary}\n" for module, summary in other_suites().items())
    parser.epilog = f"other suites, for python -m:\n{listed}\nscripts/check-device checks a device."
    add_model_or_shape(parser)
    parser.add_argument("workloads", nargs="+", help=f"{', '.join(WORKLOADS)}, or one like 500+20x40")
    parser.add_argument("--quantize")
    parser.add_argument("--skip-per-question", action="store_true", help="leave out the slowest peer")
    parser.add_argument("--llama-server", type=Path, help="the path of a llama-server binary")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model, for llama-server")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")
    try:
        workloads = {name: Workload.named(name) for name in args.workloads}
    except ValueError:
        parser.error(f"a workload is {', '.join(WORKLOADS)} or STATE+COUNTxLENGTH")

    engine, model = load_pair(args.model, args.device, args.dtype, quantize=args.quantize, **dict(args.set))
    with engine, ExitStack() as servers:
        named = contenders(engine, model, per_question=not args.skip_per_question)
        context = max(workload.state + max(workload.questions) for workload in workloads.values()) + 64
        for gguf in args.gguf:
            server = llama_server(args.llama_server, gguf, context, torch.get_num_threads())
            named[f"llama-server, {gguf.stem}"] = servers.enter_context(server)
        floor = Floor.measure(model)
        precision = f"{engine.dtype}, {args.quantize}" if args.quantize else engine.dtype
        print(f"{args.model}, {engine.device}, {precision}, {engine.kernels} kernels,", end=" ")
        print(f"matmul at {floor.flops_per_second / 1e9:,.0f} GFLOP/s; median of {args.rounds}")
        for name, workload in workloads.items():
            result = race(named, workload, model.config.vocab_size, floor, args.rounds)
            print(describe(name, result), flush=True)


if __name__ == "__main__":
    main()
