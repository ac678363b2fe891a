"""Time the engine beside its peers on random tokens, interleaved, and print the ratios."""

from contextlib import ExitStack
from pathlib import Path
from pkgutil import iter_modules

import torch

from bench.harness.compare import Floor, contenders, load_pair, race
from bench.harness.shapes import add_model_or_shape
from bench.harness.suite import suite_parser
from bench.harness.workloads import WORKLOADS, Workload
from bench.peers.llama_server import llama_server

NOT_SUITES = {"__main__", "device", "harness", "peers"}


def main() -> None:
    parser = suite_parser("bench", __doc__, "--device", "--dtype", "--quantize", "--rounds")
    modules = [module.name for module in iter_modules([str(Path(__file__).parent)])]
    listed = "".join(f"  python -m bench.{name}\n" for name in modules if name not in NOT_SUITES)
    parser.epilog = f"other suites, each with its own --help:\n{listed}  scripts/check-device"
    add_model_or_shape(parser)
    parser.add_argument("workloads", nargs="+", help=f"{', '.join(WORKLOADS)}, or one like 500+20x40")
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
        named = contenders(engine, model)
        context = max(workload.state + max(workload.questions) for workload in workloads.values()) + 64
        for gguf in args.gguf:
            server = llama_server(args.llama_server, gguf, context, torch.get_num_threads())
            named[f"llama-server, {gguf.stem}"] = servers.enter_context(server)
        floor = Floor.measure(model)
        precision = f"{engine.dtype}, {args.quantize}" if args.quantize else engine.dtype
        print(f"{args.model}, {engine.device}, {precision}, {engine.kernels} kernels,", end=" ")
        print(f"matmul at {floor.flops_per_second / 1e9:,.0f} GFLOP/s; median of {args.rounds}")
        for name, workload in workloads.items():
            race(name, named, workload, model.config.vocab_size, floor, args.rounds)


if __name__ == "__main__":
    main()
