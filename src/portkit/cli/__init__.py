"""The command line. Only this package prints."""

from portkit.system.signals import ending_at_once
from portkit.system.startup import settle_streams, use_utf8


def main() -> None:
    with ending_at_once():
        use_utf8()
        settle_streams()
        from portkit.cli.commands import run
    run()
