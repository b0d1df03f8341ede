from fastslope.cli import run

run()
