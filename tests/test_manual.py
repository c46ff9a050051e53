"""The manual's cluster files are whole, its links lead somewhere, and its first commands run."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from ray_slots.cli.main import main
from testbed.files import bootstrapped
from testbed.other_users import opening_programs
from testbed.sshd import ray_variables
from testbed.system import EXIT_S, find, need_root, program, until

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *find(ROOT / "docs", "*.md")])
# What each page's first commands have to print.
PRINTED = {
    "README.md": "request 4: encoder on localhost/0",
    "docs/guides/run-jobs.md": "GPU 0 on localhost/0",
    "docs/guides/run-ray-programs.md": "a node claimed the slot",
    "docs/guides/serve-models.md": "@",
    "docs/guides/set-up-machines.md": "localhost/0",
    "docs/guides/share-a-machine.md": "/theirs",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


FILES = {
    f"{page.stem}-{number}": text
    for page in PAGES
    for number, text in enumerate(blocks(page, "ya?ml"))
}


@pytest.mark.parametrize("name", FILES)
def test_a_cluster_file_passes_check_and_rays_own_reading(name, tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(FILES[name])
    result = CliRunner().invoke(main, ["check", str(path)])
    assert result.exit_code == 0, result.output
    assert len(bootstrapped(yaml.safe_load(FILES[name]))["available_node_types"]) > 1


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_each_link_leads_to_a_file_and_a_heading():
    links = [(p, to) for p in PAGES for to in re.findall(r"\]\((?!http)(.+?)\)", p.read_text())]
    assert len(links) > 100
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_the_readme_has_a_user_running_within_200_words():
    start, found, _ = (ROOT / "README.md").read_text().partition("ray down")
    assert found and len(start.split()) <= 200


def test_each_guide_begins_with_commands_that_are_run_here():
    for guide in find(ROOT / "docs/guides", "*.md"):
        assert re.match(r"# .*\n\n```sh\n", guide.read_text()), guide
        assert str(guide.relative_to(ROOT)) in PRINTED


@pytest.mark.cluster
@pytest.mark.parametrize("name", PRINTED)
def test_the_first_commands_run_as_they_stand(bed, name):
    need_root()  # They use the default ports and folders, which have to be the test's own.
    (bed.home / "examples").symlink_to(ROOT / "examples")
    if name == "README.md":
        (bed.home / "cluster.yaml").write_text(FILES["README-0"])
    commands = blocks(ROOT / name, "sh")[0].replace("pip install .\n", "")
    own_folders = opening_programs(shared=[bed.folder], own=["/tmp", "/var/tmp"])
    script = "\n".join([*own_folders, "cd; set -o pipefail", commands])
    env = {"HOME": str(bed.home), "PATH": f"{bed.prefix}/bin:/usr/bin:/bin", **ray_variables()}
    if name not in ("README.md", "docs/guides/run-jobs.md"):  # The others need no dashboard.
        env["RAY_START_HOOK"] = "lean_head.main"
    shell = [program("unshare"), "--mount", "bash", "-ec", script]
    ran = subprocess.run(shell, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert ran.returncode == 0 and PRINTED[name] in ran.stdout, ran.stdout[-3000:] + ran.stderr
    until(lambda: not bed.processes(), EXIT_S, bed.processes)
