"""Fits gates or routers to a frozen model, evaluates them and exports the result.

python -m drllm_jax.main --config=FILE_OR_NAME --workdir=DIR [--stages=...] [--config.section.field=VALUE]
"""

import ipaddress
import os
import re
import sys
import traceback
from collections.abc import Sequence

from absl import flags
from ml_collections import ConfigDict, config_flags

from drllm_jax import config
from drllm_jax.errors import InputError, first_line, plain_errors


class _ConfigParser(flags.ArgumentParser):
    """ml-collections' own reads the file with `load_module`, which Python 3.15 lacks."""

    def parse(self, argument: str) -> ConfigDict:
        return config.load(argument)


def _parse(argv: Sequence[str]) -> flags.FlagValues:
    for argument in argv:
        if argument.startswith("--config."):
            config.require_field(argument.partition("=")[0].removeprefix("--config."))

    options = flags.FlagValues()
    config_flags.DEFINE_config_file(
        "config", None, "A config file, or a shipped config's name.", options, sys_argv=list(argv)
    )
    options["config"].parser = _ConfigParser()
    flags.DEFINE_string("workdir", None, "The run's folder: local, or a URL such as gs://bucket/run.", options)
    flags.DEFINE_list("stages", [], "Some of search, train, evaluate, export. Default: all that are needed.", options)
    flags.DEFINE_bool("dry_run", False, "Print the memory and work ahead, and stop.", options)
    flags.DEFINE_bool("fetch", False, "Download the model and the questions, and stop.", options)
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
        raise InputError(first_line(error)) from None
    if extra:
        raise InputError(f"unexpected arguments: {' '.join(extra)}")
    if options.config is None or not (options.workdir or options.dry_run or options.fetch):
        raise InputError("give --config and --workdir, as in --config=quickstart --workdir=runs/demo")
    if len({options[name].value is None for name in ("coordinator", "num_processes", "process_id")}) > 1:
        raise InputError("--coordinator, --num_processes and --process_id go together")
    if options.coordinator is not None:
        if not re.fullmatch(r"[^/\s]+:\d{1,5}", options.coordinator):
            raise InputError(f"--coordinator must be HOST:PORT, not {options.coordinator!r}")
        if options.process_id >= options.num_processes:
            raise InputError(f"--process_id counts from 0, so it must be below {options.num_processes}")
    config.validate(options.config)
    return options


def _run(options: flags.FlagValues) -> None:
    # Imported only now, so that a mistyped flag fails at once.
    from drllm_jax import dry_run, pipeline

    with plain_errors():
        if options.dry_run:
            dry_run.report(options.config)
        elif options.fetch:
            _fetch(options.config)
        else:
            pipeline.execute(options.config, options.workdir, options.stages)


def _fetch(settings: ConfigDict) -> None:
    """Fills the Hugging Face cache, for hosts that have no network."""
    from drllm_jax.model.source import Source
    from drllm_jax.tasks import registry

    registry.load(settings.data, settings.prompt, is_chat_model=False)
    files = Source(settings.model.name, settings.model.revision).weight_files
    print(f"The questions are ready, and the model is in {files[0].parent}")


def _bind_address(coordinator: str | None) -> str | None:
    """Where process 0 listens. None leaves it to JAX: JAX_COORDINATOR_BIND_ADDRESS, or else every interface."""
    if coordinator is None or "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
        return None
    host = coordinator.rpartition(":")[0].strip("[]")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        # Debian and Ubuntu map a machine's own name to a loopback address, which no other host can reach.
        return coordinator if host == "localhost" else None
    return coordinator


def _run_on_several_hosts(options: flags.FlagValues) -> None:
    import jax

    jax.config.update("jax_cpu_collectives_implementation", None)  # devices of different hosts never talk
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    with plain_errors():
        try:
            jax.distributed.initialize(
                options.coordinator,
                options.num_processes,
                options.process_id,
                cluster_detection_method="deactivate" if options.coordinator else None,
                coordinator_bind_address=_bind_address(options.coordinator),
            )
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"cannot join the other hosts ({first_line(error)}); outside Slurm or a TPU slice, give "
                "--coordinator, --num_processes and --process_id"
            ) from None
    try:
        from drllm_jax.store import hosts

        _run(options)
        # JAX's own wait at exit gives up after five minutes, and process 0 may need longer for the export.
        hosts.barrier()
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else traceback.format_exc()
        if not isinstance(status, int):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        # An orderly exit would wait for hosts that are waiting for this one.
        os._exit(status if isinstance(status, int) else 1)


def main(argv: Sequence[str]) -> None:
    with plain_errors():
        options = _parse(argv)
    joins = (options.distributed or options.coordinator) and not options.fetch
    (_run_on_several_hosts if joins else _run)(options)


if __name__ == "__main__":
    main(sys.argv)
