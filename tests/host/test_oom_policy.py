"""Which unit of systemd's a process is in. The paths are those of systemd 252."""

import pytest

from ray_slots.host.agent import oom_policy

USERS = "/user.slice/user-1000.slice/user@1000.service/app.slice"


@pytest.mark.parametrize(
    ("control_groups", "expected"),
    [
        (f"0::{USERS}/tmux-spawn-0f.scope\n", ("tmux-spawn-0f.scope", True)),
        (f"0::{USERS}/notebook.service/kernels\n", ("notebook.service", True)),
        ("0::/user.slice/user-1000.slice/session-4.scope\n", ("session-4.scope", False)),
        ("0::/system.slice/hub.service\n", ("hub.service", False)),
        ("0::/\n", None),
        ("4:memory:/system.slice/hub.service\n0::/system.slice/hub.service\n", None),
    ],
)
def test_the_innermost_unit_counts_and_only_with_cgroup_v2(control_groups, expected):
    unit = oom_policy.unit_of(control_groups)
    assert (unit and (unit.name, unit.is_users)) == expected
