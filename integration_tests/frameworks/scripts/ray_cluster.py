"""Hold a Ray cluster that knows nothing of Shardwise, as a remote one would, while the given command runs."""

import importlib.util
import os
import subprocess
import sys
import tempfile

import ray

with tempfile.TemporaryDirectory() as sockets:  # pytest's paths are too long for them.
    sizes = {"num_cpus": 4, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 * 2**20}
    cluster = ray.init(address="local", include_dashboard=False, _temp_dir=sockets, **sizes)
    try:
        assert ray.get(ray.remote(lambda: importlib.util.find_spec("deepspeed") is None).remote())
        address = {"RAY_ADDRESS": cluster.address_info["gcs_address"]}
        code = subprocess.run(sys.argv[1:], env=os.environ | address, check=False).returncode
    finally:
        ray.shutdown()
sys.exit(code)
