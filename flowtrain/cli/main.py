"""Parses the command line. Each command imports what it needs itself, JAX least of all."""

import argparse
import contextlib
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .._util.checks import Refusal
from .._util.text import printable
from ..rundir.mailbox import VERBS
from ..rundir.storage.locations import Location, as_url, locate
from ..tools import watch

_SWEEP = "train a script with each combination of some settings, and find the best"
_ANYWAY = "--resume-anyway"
_COMMAND = "COMMAND replaces the one that the run recorded, as in: -- flowtrain run train.py --lr 1"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("flowtrain", description="Start, watch and steer runs.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    status = command("status", "show whether runs are alive, how far they are, and their stats")
    status.epilog = "A run that has been silent for 90 seconds counts as dead."
    runs = "a run's folder, or a folder of runs, such as a sweep's"
    status.add_argument("runs", nargs="+", type=_place, metavar="RUN", help=runs)
    _add_goal(status, required=False)
    status.add_argument(
        "--format", choices=["text", "json", "csv"], default="text", help="of the table"
    )

    ctl = command("ctl", "tell a live run to stop, save, validate or change a hyperparameter")
    ctl.add_argument("run", type=_place, metavar="RUN")
    ctl.add_argument("verb", choices=VERBS)
    ctl.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="for set")
    ctl.add_argument("--wait", action="store_true", help="wait for the run's answer")

    plot = command("plot", "draw the curves of runs, as a picture or one HTML page")
    plot.add_argument("runs", nargs="+", type=_place, metavar="RUN", help=runs)
    plot.add_argument(
        "-o", "--output", type=_place, default="curves.png", help=".png, .svg or .html"
    )
    stats = "names or patterns; 18 by default. TRAINING,VALIDATION draws two in one panel"
    plot.add_argument("--stats", nargs="+", metavar="NAME", help=stats)
    plot.add_argument("--log", action="store_true", help="put the values on a log scale")
    plot.add_argument(
        "--smooth", type=_count, default=1, metavar="STEPS", help="average over so many steps"
    )
    _add_goal(plot, required=False)

    diff = command("diff", "say why two runs differ, where their losses part, and in which layers")
    diff.add_argument("runs", nargs=2, type=_place, metavar="RUN")

    score = command("eval", "score each checkpoint of a run with the run's own validation")
    score.usage = "flowtrain eval RUN [--watch] [-o FOLDER] [-- COMMAND]"
    score.epilog = (
        "A checkpoint that is removed before it is read is skipped, so raise max_to_keep if "
        f"scoring is slower than training. {_COMMAND}"
    )
    score.add_argument("run", type=_place, metavar="RUN")
    score.add_argument("--watch", action="store_true", help="go on until the run has ended")
    score.add_argument("-o", "--output", type=_place, metavar="FOLDER", help="by default RUN/eval")

    explain = command("explain", "replay a step, to find the cause of a NaN or of a loss spike")
    explain.usage, explain.epilog = "flowtrain explain RUN [--step N] [-- COMMAND]", _COMMAND
    explain.add_argument("run", type=_place, metavar="RUN")
    explain.add_argument(
        "--step", type=_count, metavar="N", help="by default the first NaN, or the sharpest rise"
    )

    rerun = command("rerun", "take steps again, with the callbacks that the script has gained")
    rerun.usage = "flowtrain rerun RUN [--steps A:B] [--callbacks [NAME ...]] [-- COMMAND]"
    rerun.epilog = _COMMAND
    rerun.add_argument("run", type=_place, metavar="RUN")
    rerun.add_argument(
        "--steps", type=_span, default=(0, None), metavar="A:B", help="after A and up to B"
    )
    rerun.add_argument(
        "--callbacks", nargs="*", metavar="NAME", help="these of the script's, new or not"
    )

    export = command("export", "write a checkpoint's weights as .safetensors or .npz")
    sources = "a run, one checkpoint, RUN/min-STAT or hf://OWNER/MODEL; several are averaged"
    export.add_argument("source", nargs="+", help=sources)
    export.add_argument("output", type=_place)
    export.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    export.add_argument(
        "--only", action="append", metavar="PATTERN", help="a regular expression for the names"
    )
    export.add_argument("--raw", action="store_true", help="the weights, not their moving average")

    test = command("notify-test", "send a test message, and say whether it was accepted")
    test.add_argument("target", metavar="URL", help="as for SendStat")
    test.add_argument("--secret", help="to sign a webhook with")

    check = command(
        "check", "a dry run: the memory, operations and loading speed of a script's config"
    )
    check.usage = "flowtrain check [--device-memory GB | --run] (SCRIPT [SETTINGS] | -- COMMAND)"
    check.epilog = "COMMAND is the one that trains, as in: -- python -m project.train --lr 1"
    way = check.add_mutually_exclusive_group()
    way.add_argument(
        "--device-memory", type=_gigabytes, metavar="GB", help="by default, this device's"
    )
    way.add_argument(
        "--run", action="store_true", help="instead, train, save and resume a few real steps"
    )
    check.add_argument("script", nargs=argparse.REMAINDER, help="the script and its settings")

    run = command("run", "train with the config that a script's get_config returns")
    run.add_argument(
        _ANYWAY, action="store_true", help="resume although the experiment has changed"
    )
    run.add_argument(
        "--restarts",
        type=partial(_count, least=0),
        metavar="N",
        help="report a kill, a hang or a passing fault, and resume up to N times",
    )
    run.add_argument("script", type=Path)
    run.add_argument(
        "settings", nargs=argparse.REMAINDER, help="--config FILE.yaml, --NAME VALUE or --help"
    )
    command("sweep", _SWEEP)
    return parser


def _sweep_parser() -> argparse.ArgumentParser:
    """It is separate, since the script's settings may come anywhere among its flags."""
    sweep = argparse.ArgumentParser(
        "flowtrain sweep",
        usage="%(prog)s SCRIPT [--NAME VALUES ...] (--minimize STAT | --maximize STAT) --dir DIR",
        description=_SWEEP,
        epilog="VALUES is one value, a list (1e-4,1e-3) or a range (0:0.5 or 1e-5:1e-1:log). "
        "Results are averaged over --seed, --fold and any --NAME_seed. A setting that is named "
        "like a flag above goes after --. With several trials at once, a search's choices depend "
        "on which end first. No trial spans several hosts, and a TPU host runs one at a time. "
        "Delete the folder of a pruned or diverged trial to have it run again.",
        allow_abbrev=False,
    )
    sweep.set_defaults(command="sweep")
    sweep.add_argument("script", type=Path, metavar="SCRIPT", help="it must define get_config")
    _add_goal(sweep, required=True)
    add = sweep.add_argument
    add("--dir", type=_place, required=True, help="for the trials; the same command resumes")
    add("--trials", type=_count, metavar="N", help="search N combinations with Optuna, and prune")
    add("--search-seed", type=int, metavar="N", help="for the search's draws; 0 by default")
    add("--trial-devices", type=_count, default=1, metavar="N", help="for each trial; 1 by default")
    add("--notify", metavar="URL", help="where to tell the winner, as for SendStat")
    return sweep


def _add_goal(parser: argparse.ArgumentParser, required: bool) -> None:
    goal = parser.add_mutually_exclusive_group(required=required)
    goal.add_argument("--minimize", metavar="STAT", help="rank runs by it, lowest first")
    goal.add_argument("--maximize", metavar="STAT", help="rank runs by it, highest first")


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"give a whole number{' above 0' * least}, not {text!r}")
    return int(text)


def _span(text: str) -> tuple[int, int | None]:
    start, colon, stop = text.partition(":")
    if not (colon and f"0{start}{stop}".isdecimal()):
        raise argparse.ArgumentTypeError(f"give two steps, as in 1000:2000 or 1000:, not {text!r}")
    return int(start or 0), int(stop) if stop else None


def _place(text: str) -> Location:
    """A local path stays as it was typed."""
    try:
        return locate(text) if as_url(text) else Path(text)
    except ValueError as error:  # argparse would quote the text, which may hold a secret
        raise argparse.ArgumentTypeError(str(error)) from None


def _gigabytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (size := float(text.upper().removesuffix("GB"))) < math.inf:
            return size
    raise argparse.ArgumentTypeError(f"give the gigabytes of one device, such as 80, not {text!r}")


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    has_tail = "--" in words and words[0] in ("eval", "explain", "rerun", "sweep")
    end = words.index("--") if has_tail else len(words)
    if words[:1] == ["sweep"]:
        args, settings = _sweep_parser().parse_known_args(words[1:end])
        args.settings = settings + words[end + 1 :]
    else:
        args = _parser().parse_args(words[:end])
    if args.command == "run" and args.restarts is not None:
        from ..tools.restarts.supervisor import supervise

        flags = [_ANYWAY] * args.resume_anyway
        return supervise(["run", *flags, str(args.script), *args.settings], args.restarts)
    if args.command in ("run", "check", "eval", "explain", "rerun"):
        return _with_script(args, words[end + 1 :])
    try:
        return _tool(args)
    except (OSError, ValueError, ImportError) as error:
        print(f"flowtrain {args.command}: {printable(str(error))}", file=sys.stderr)
        return 1


def _with_script(args: argparse.Namespace, command: Sequence[str]) -> int:
    from . import script_commands

    try:
        if args.command == "run":
            settings = [word for word in args.settings if word != _ANYWAY]
            anyway = args.resume_anyway or _ANYWAY in args.settings
            return script_commands.run(args.script, settings, anyway)
        if args.command == "check":
            return script_commands.check(args.script, args.device_memory, args.run)
        if args.command == "rerun":
            return script_commands.rerun(args.run, args.steps, args.callbacks, command)
        if args.command == "explain":
            return script_commands.explain(args.run, args.step, command)
        return script_commands.evaluate(args.run, args.output, args.watch, command)
    except Refusal as error:  # any other may be the script's, and keeps its traceback
        print(f"flowtrain {args.command}: {printable(str(error))}", file=sys.stderr)
        return 1


def _goal(args: argparse.Namespace) -> tuple[str | None, bool]:
    return (args.minimize, False) if args.maximize is None else (args.maximize, True)


def _tool(args: argparse.Namespace) -> int:
    if args.command == "status":
        return watch.show_status(args.runs, args.format, *_goal(args))
    if args.command == "sweep":
        from ..sweep.command import sweep

        return sweep(args, args.settings)
    if args.command == "ctl":
        return watch.control(args.run, args.verb, args.settings, args.wait)
    if args.command == "diff":
        from ..tools.compare.diff import show_diff

        return show_diff(*args.runs)
    if args.command == "plot":
        from ..tools.compare.plot import plot

        plot(args.runs, args.output, args.stats, args.log, args.smooth, _goal(args))
    elif args.command == "export":
        import jax

        from ..weights.export import export_weights

        jax.config.update("jax_platforms", "cpu")  # a live run may be using the GPU or TPU
        export_weights(args.source, args.output, args.dtype, averaged=not args.raw, only=args.only)
    else:
        from ..callbacks.notify.sender import send_test

        send_test(args.target, args.secret)
    print(f"Wrote {args.output}." if "output" in args else "The message was accepted.")
    return 0
