"""What every test shares. No client in these tests can reach anything but loopback."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.servers"]

# Set before any cloud client is imported. Tests that start a server name its own port.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_TOKEN="hf_testing",
    HF_HUB_DISABLE_TELEMETRY="1",
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples():
    """The folder of files from the real writers."""
    folder = os.environ.get("TENSORFERRY_SAMPLES")
    if not folder:
        pytest.skip("TENSORFERRY_SAMPLES does not name a folder of samples")
    return Path(folder)


@pytest.fixture(scope="session")
def release_1_python():
    """The interpreter in which release 0.1 is installed."""
    folder = os.environ.get("TENSORFERRY_RELEASE_1")
    if not folder:
        pytest.skip("TENSORFERRY_RELEASE_1 does not name a folder; .ci/release-1 installs it")
    return f"{folder}/bin/python"


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """The README's small archive of every format."""
    folder = tmp_path_factory.mktemp("configs")
    script = shutil.copy(Path(__file__).parent.parent / "configs/make_example.py", folder)
    subprocess.run([sys.executable, script], check=True, capture_output=True)
    return folder / "example/archive"


@pytest.fixture(autouse=True, scope="session")
def _outcomes_are_pickled():
    """Most tests run in threads. They must still fail if an outcome could not leave a worker."""
    from tensorferry_jobs.engine.pool import Pool

    submit = Pool.submit
    Pool.submit = lambda pool, call, *rest: submit(
        pool, lambda: pickle.loads(cloudpickle.dumps(call())), *rest
    )


@pytest.fixture
def clock(monkeypatch):
    """Retries wait on this clock, and take no real time. Workers that are threads share it."""
    from tensorferry.storage import retries
    from tests.services import Clock

    monkeypatch.setattr(retries, "time", clock := Clock())
    return clock


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI provides everything, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("TENSORFERRY_NO_SKIPS"):
        report.outcome = "failed"
    return report
