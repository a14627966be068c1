"""A user's playbook: stock operations before, between and after our steps, and its own proof."""

from pyinfra.operations import files, server

from inferfleet import steps


def names_a_city(llm: steps.Server) -> None:
    if not all("Paris" in answer for answer in llm.ask("Name a city.")):
        raise steps.Failure("it names no city")


plan = steps.survey()
steps.check(plan)

files.directory(name="Make the site's folder", path="/srv/site", _sudo=True)

steps.install_runtimes(plan)
steps.fetch_models(plan)
steps.write_releases(plan)

files.line(name="Note the staging", path="/srv/site/events", line="staged", _sudo=True)

switched = steps.roll_out(plan, prove=[steps.check_answers, names_a_city])

url = f"http://127.0.0.1:{plan.services['llm'].port}/v1/models"
server.shell(
    name="Tell the site, but only after a switch",
    commands=[f"curl -s -o /dev/null -w 'answered %{{http_code}}\\n' {url} >>/srv/site/events"],
    _if=switched.did_change,
    _sudo=True,
)

steps.collect(plan)
