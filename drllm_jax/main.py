"""Searches routes, trains routers, evaluates them and exports the result.

python -m drllm_jax.main --config=FILE_OR_NAME --workdir=DIR [--stages=...] [--config.section.field=VALUE]
"""

import os
import sys
import traceback
from collections.abc import Sequence

from absl import flags
from ml_collections import config_flags

from drllm_jax import config
from drllm_jax.errors import InputError, plain_errors


def _parse(argv: Sequence[str]) -> flags.FlagValues:
    argv = list(argv)
    for index, argument in enumerate(argv):
        name, equals, value = argument.partition("=")
        if name.startswith("--config."):
            config.require_field(name.removeprefix("--config."))
        elif name == "--config" and equals:
            argv[index] = f"--config={config.locate(value)}"
        elif name == "--config" and argv[index + 1 :]:
            argv[index + 1] = config.locate(argv[index + 1])

    options = flags.FlagValues()
    config_flags.DEFINE_config_file(
        "config", None, "A config file, or a shipped config's name.", options, sys_argv=argv
    )
    flags.DEFINE_string("workdir", None, "The run's folder: local, or a URL such as gs://bucket/run.", options)
    flags.DEFINE_list("stages", [], "Some of search, train, evaluate, export. Default: all.", options)
    flags.DEFINE_bool("dry_run", False, "Print the memory and work ahead, and stop.", options)
    flags.DEFINE_bool("distributed", False, "Join the other hosts of a TPU slice or Slurm job.", options)
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, to join hosts by hand.", options)
    flags.DEFINE_integer("num_processes", None, "With --coordinator.", 1, flag_values=options)
    flags.DEFINE_integer("process_id", None, "With --coordinator.", 0, flag_values=options)
    if {"-h", "--help"} & set(argv):
        print(__doc__, *(f"--{name}: {options[name].help}" for name in options), sep="\n")
        sys.exit()
    try:
        _, *extra = options(argv)
    except Exception as error:  # a config file is the user's code, and may raise anything
        # ml-collections puts a whole traceback into the message, with the cause last.
        raise InputError((str(error).strip() or repr(error)).splitlines()[-1]) from None
    if extra:
        raise InputError(f"unexpected arguments: {' '.join(extra)}")
    if options.config is None or not (options.workdir or options.dry_run):
        raise InputError("give --config and --workdir, as in --config=quickstart --workdir=runs/demo")
    if len({options[name].value is None for name in ("coordinator", "num_processes", "process_id")}) > 1:
        raise InputError("--coordinator, --num_processes and --process_id go together")
    config.validate(options.config)
    return options


def _run(options: flags.FlagValues) -> None:
    # Imported only now, so that a mistyped flag fails at once.
    from drllm_jax import dry_run, pipeline

    with plain_errors():
        if options.dry_run:
            dry_run.report(options.config)
        else:
            pipeline.execute(options.config, options.workdir, options.stages)


def _run_on_several_hosts(options: flags.FlagValues) -> None:
    import jax

    jax.config.update("jax_cpu_collectives_implementation", None)  # hosts exchange only files
    jax.distributed.initialize(
        options.coordinator,
        options.num_processes,
        options.process_id,
        cluster_detection_method="deactivate" if options.coordinator else None,
        coordinator_bind_address=options.coordinator,
        shutdown_timeout_seconds=24 * 3600,  # the others wait while process 0 writes the export
    )
    try:
        _run(options)
    except BaseException as error:
        print(
            error.code if isinstance(error, SystemExit) else traceback.format_exc(),
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # an orderly exit would wait for hosts that are waiting for this one


def main(argv: Sequence[str]) -> None:
    with plain_errors():
        options = _parse(argv)
    (_run_on_several_hosts if options.distributed or options.coordinator else _run)(options)


if __name__ == "__main__":
    main(sys.argv)
