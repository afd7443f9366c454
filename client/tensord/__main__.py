"""Run the `tensord` command as `python -m tensord`."""

from tensord._cli.commands import main

main()
