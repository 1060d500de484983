"""What scripts read: config objects, hostfiles, mpirun's variables and reports."""

import os
import pydoc
from unittest import mock

import pytest

import shardwise
from shardwise import ConfigError, DeepSpeedConfig, env_report
from shardwise._deepspeed.config import load_config
from shardwise.launcher import runner
from shardwise.runtime.zero.config import DeepSpeedZeroConfig, DeepSpeedZeroOffloadOptimizerConfig


def test_a_config_shows_what_is_written_in_any_spelling():
    zero = {"stage": "2", "cpu_offload": True, "stage3_allgather_sequential": "true", "reduce_scatter": "auto"}
    given = {"train_batch_size": 6, "gradient_accumulation_steps": 3, "bfloat16": {"enabled": True}}
    config = DeepSpeedConfig(given | {"zero_optimization": zero, "activation_checkpointing": {"profile": 1}})
    assert (config.train_micro_batch_size_per_gpu, config.zero_optimization_stage, config.world_size) == (2, 2, 1)
    assert config.bfloat16_config.enabled and config.activation_checkpointing_config.profile is True
    section = config.zero_config
    assert (section.offload_optimizer.device, section.offload_param) == ("cpu", None)
    assert section.allgather_sequential is section.reduce_scatter is True
    assert DeepSpeedZeroConfig(**section.model_dump()) == section
    with pytest.raises(AttributeError, match="data efficiency"):
        _ = config.data_efficiency_config
    with pytest.raises(AttributeError, match=r"does not provide DeepSpeedZeroConfig\.leaf_module"):
        _ = section.leaf_module


def test_a_section_takes_a_section_and_refuses_what_is_wrong():
    offload = DeepSpeedZeroOffloadOptimizerConfig(device="nvme", nvme_path="/disk", pipeline_read=True)
    assert offload.pipeline and DeepSpeedZeroConfig(offload_optimizer=offload).offload_optimizer == offload
    for keys in ({"stage": 4}, {"stgae": 1}):
        with pytest.raises(ConfigError, match=next(iter(keys))):
            DeepSpeedZeroConfig(**keys)


@pytest.mark.parametrize("keys", [{"deterministic_mode": 2}, {"disable_python_gc": []}])
def test_keys_for_the_process_are_checked(keys):
    with pytest.raises(ConfigError, match=next(iter(keys))):
        DeepSpeedConfig({"train_batch_size": 1, **keys})


@pytest.mark.parametrize("level", ["loud", 20, {"a": 1}])
def test_an_unknown_log_level_is_named_and_stops_nothing(level):
    config = load_config({"train_batch_size": 1, "log_level": level}, world_size=1)
    (note,) = config.notes
    assert config.log_level is None and note.startswith("log_level has no effect: it should be 'debug', ")


def test_a_dotted_name_is_located_as_in_any_package():
    assert pydoc.locate("shardwise.runtime.zero.config.DeepSpeedZeroConfig") is DeepSpeedZeroConfig
    assert pydoc.locate("shardwise.initialize") is shardwise.initialize
    assert pydoc.locate("shardwise.inference.engine") is None


def test_a_hostfile_is_read_and_filtered(tmp_path):
    assert runner.fetch_hostfile(tmp_path / "hosts") is None
    (tmp_path / "hosts").write_text("b slots=3\na slots=2\n")
    pool = runner.fetch_hostfile(tmp_path / "hosts")
    assert list(runner.parse_inclusion_exclusion(pool, "a@b:2,0", "").items()) == [("b", [0, 2]), ("a", [0, 1])]
    assert runner.parse_inclusion_exclusion(pool, "", "a:0,1@b:1") == {"b": [0, 2]}
    for include, exclude, said in (("a", "b", "contradict"), ("c", "", "host 'c'"), ("", "a:2", "slot 2 of a")):
        with pytest.raises(ValueError, match=said):
            runner.parse_inclusion_exclusion(pool, include, exclude)
    with pytest.raises(ValueError, match="no script"):
        runner.main([])


@pytest.mark.parametrize(("task", "expected"), [((), "0 0 1"), ((2, 3, 2, 3), "2 2 3")])
def test_mpi_discovery_sets_the_variables(task, expected):
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    with mock.patch.dict(os.environ, zip(names, map(str, task), strict=False), clear=True):
        shardwise.comm.mpi_discovery(1234)
        found = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")]
    assert " ".join(found) == f"{expected} 127.0.0.1 1234"


def test_reports_are_printed_only_as_asked(capsys):
    shardwise.runtime.utils.see_memory_usage("not forced")
    shardwise.runtime.utils.see_memory_usage("after forward", force=True)
    env_report.main(hide_operator_status=True)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "after forward" and float(lines[1].split()[1]) > 0
    assert "Versions" in lines and "Kernels" not in lines


def test_a_range_is_closed_when_its_function_raises():
    accelerator = mock.Mock()
    with (
        mock.patch("shardwise._deepspeed.script_utils.get_accelerator", lambda: accelerator),
        pytest.raises(ValueError),
    ):
        shardwise.utils.instrument_w_nvtx(int)("x")
    assert accelerator.mock_calls == [mock.call.range_push("int"), mock.call.range_pop()]
