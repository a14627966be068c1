from inferfleet.cli.acceptance import acceptance

acceptance(prog_name="python -m inferfleet.cli.acceptance")
