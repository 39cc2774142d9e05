"""The command line. Only this package prints."""

from portkit.system.signals import exit_immediately_on_ctrl_c
from portkit.system.startup import settle_streams, use_utf8


def main() -> None:
    with exit_immediately_on_ctrl_c():
        use_utf8()
        settle_streams()
        from portkit.cli.commands import run
    run()
