import os
import stat

import pytest

from ray_slots.system import store
from testbed.system import need_root


def mode_of_a_new_file(folder):
    store.write_private(path := f"{folder}/deep/er/file", b"secret")
    return stat.S_IMODE(os.stat(path).st_mode)


def test_only_a_folder_that_was_shared_opens_what_is_put_in_it(tmp_path):
    for name in ("scratch", "share"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o777)
    store.begin_sharing(f"{tmp_path}/share")
    assert mode_of_a_new_file(tmp_path / "scratch") == 0o600
    assert mode_of_a_new_file(tmp_path / "share") == 0o666
    with pytest.raises(OSError, match="not empty"):
        store.remove_share_if_empty(f"{tmp_path}/share")


@pytest.mark.long
def test_another_users_mark_shares_nothing(tmp_path):
    need_root()
    store.begin_sharing(str(tmp_path))
    os.chown(next(tmp_path.iterdir()), 4321, 4321)
    assert mode_of_a_new_file(tmp_path) == 0o600
