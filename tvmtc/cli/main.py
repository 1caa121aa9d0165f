"""The `tvmtc` command. The API imports its work on first use, so that `--help` is instant."""

import atexit
import errno
import gc
import warnings
from typing import Any

import click

from tvmtc import __version__
from tvmtc.cli.arguments import Group
from tvmtc.cli.cards import cards
from tvmtc.cli.compare import compare
from tvmtc.cli.doctor import doctor
from tvmtc.cli.explain import explain
from tvmtc.cli.export import export
from tvmtc.cli.inspect import inspect
from tvmtc.cli.log import log
from tvmtc.cli.report import report
from tvmtc.cli.run import run
from tvmtc.cli.sample import sample
from tvmtc.cli.selftest import selftest
from tvmtc.cli.serve import serve
from tvmtc.cli.tasks import tasks
from tvmtc.cli.tune import tune
from tvmtc.errors import UserError, UserNotice


class _Main(Group):
    def invoke(self, ctx: click.Context) -> Any:
        """`ctx.obj` lists the warnings so far."""
        ctx.obj, usual = [], warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
            if category is not UserNotice:
                return usual(message, category, *place)
            ctx.obj.append(str(message))
            click.echo(f"Warning: {message}", err=True)

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", UserNotice)
                warnings.showwarning = show  # type: ignore[assignment]
                return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            if error.errno in (None, errno.EPIPE):  # click ends quietly on a closed pipe
                raise
            problem = ": ".join(filter(None, [error.filename and str(error.filename), error.strerror]))
            raise click.ClickException(f"{problem}\nfix: check the path, its permissions and the free space") from None


@click.group(
    cls=_Main,
    commands=[tune, tasks, compare, inspect, export, run, explain, report, log, serve, sample, cards, doctor, selftest],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tvmtc")
def main() -> None:
    """Tune convolutions onto NVIDIA tensor cores, and prove that they run there.

    Start with `tvmtc tune resnet50 --target rtx3090`, which needs no GPU.
    """
    gc.set_threshold(20_000)  # imports and plans make millions of objects, and hardly a cycle
    atexit.register(gc.freeze)  # nor is garbage worth looking for at the end
