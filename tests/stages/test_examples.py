"""The example for Ray Serve scales out and in with no failed request, while a slot is drained."""

from pathlib import Path

import pytest
import yaml

from testbed.cluster import LEAN_HEAD, next_result

pytestmark = pytest.mark.cluster
PIPELINE = Path(__file__).parents[2] / "examples/pipeline"


@pytest.mark.libraries
def test_serves_own_autoscaling_drives_the_slots(bed):
    cluster = bed.cluster({})
    cluster.config = yaml.safe_load((PIPELINE / "serve.yaml").read_text())
    cluster.config["file_mounts"] = {"~/ray-slots-pipeline": str(PIPELINE)}
    cluster.config["provider"]["state_dir"] = str(bed.folder / "state")
    cluster.config["head_start_ray_commands"] = LEAN_HEAD
    cluster.save()
    cluster.up()
    script = """
        sys.path.insert(0, os.path.expanduser("~/ray-slots-pipeline"))
        import with_serve as example
        def hold():
            result("scaled out")
            while not os.path.exists(os.path.expanduser("~/drained")): time.sleep(0.2)
        example.main(hold=hold)
        result("scaled in")
    """
    with cluster.driver(script) as driver:
        try:
            assert next_result(driver.stdout) == "scaled out"
            cluster.cli("drain", "localhost/1", "--deadline", 600)
            cluster.await_slot("localhost/1", state="cordoned")
            (bed.home / "drained").touch()
            assert next_result(driver.stdout) == "scaled in"
        except AssertionError:
            print(cluster.story())
            raise
        finally:
            driver.kill()
