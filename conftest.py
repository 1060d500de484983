"""The tiers. A test is slow or in the default run, never both, and the quick tier is a part of the default run.

A test is slow by its mark or by a line of SLOW. Lines are regular expressions, searched for in pytest's id of a test.
"""

import re

import pytest

# These need other packages, so each folder has a nox session of its name. pytest enters them only when they are named.
collect_ignore = ["integration_tests/ecosystem", "integration_tests/frameworks"]

SLOW = (
    r"/check_\w+\.py::",
    r"\[deferred-[34]\b",  # More ranks than cores, over gloo.
    r"(test_control_flow.py|test_parameters.py)::\w+\[cuda-",
    r"(test_shard_gradients.py|test_shard_optimizer.py)::\w+\[cuda-.*stage=[012]",
    # Habits around the loop run by default under the deferred streams, or else in shared memory.
    r"(test_engine_gradients.py|test_unseen_reads.py|test_other_optimizers.py)::\w+\[(shared|cuda)-",
    r"(test_quantised.py|test_plain_copies.py|test_saving_weights.py|test_streaming_weights.py)::\w+\[cuda-",
    r"test_parameter_habits.py::\w+\[(shared|cuda)-|test_random_habits.py::\w+\[shared-",
    r"test_early_update.py::\w+\[(cuda-|deferred-|shared-2-what_a_script.*fp16)",
    r"test_spare_memory.py::test_(on_|the_plan)",
    r"test_vote_counts.py::",
    r"test_compile.py::test_inductor",
    r"test_compile_graph_passes.py::(test_on_ranks|test_inductor)",
    r"test_device_training.py::test_fused_optimizers|test_device_training.py::test_training_on_four_ranks",
    r"test_cli_ssh.py::test_a_program_that_calls_the_launcher",
    r"test_documented_commands.py::.*shardwise exec",
    r"test_engine_meters_and_reductions.py::\w+\[(deferred|cuda)-",
    r"test_engine_offload.py::test_state_on_disk_is_not_resident",
    r"test_example.py|test_faults.py::test_a_death_ends_an_exchange",
    r"test_gpu_check.py::.*rehearsal",
    r"test_kernels_build.py::test_a_failing_nvcc",
    r"test_memory.py::(test_memory\[|test_traffic\[torch-)",
    r"test_libraries.py::\w+\[gpus-|test_device_streams.py",
    r"test_16_bit_optimizers.py::\w+\[cuda-|test_state_offload.py::\w+\[deferred-",
    r"test_moe_layer.py::(test_on_four_ranks|\w+\[cuda-)",
    r"(test_model_helpers.py|test_interruptions.py|test_wire_formats.py)::\w+\[cuda-",
    r"test_pipeline.py::(test_on_four_ranks|\w+\[cuda-)",
    r"test_plan_accuracy.py::(.*a_split_models|\w+\[cuda-)",
    r"/test_profile.py",
    r"test_random_models.py::\w+\[(shared-3|deferred)",
    r"test_savings.py::\w+\[(deferred|cuda)-|test_savings.py::.*(a_(compiled|split)_model|cannot_be_compiled)",
    r"test_memory_budget.py::\w+\[cuda-",
    r"test_shim.py::test_every_module_is_an_attribute",
    r"test_sequence_splitting.py|test_throughput.py",
    r"test_smaller_state.py::\w+\[(cuda-|.*(other_fused|form=(all_bf16|fp)))",
    r"test_splitting.py::(test_on_four_ranks|\w+\[cuda-)",
    r"test_transformers_models.py::\w+\[torch-",
    r"test_two_hosts.py",
)
# Slow tests that CI leaves out, since it runs a close neighbour, such as the same case at another stage or transport.
COVERED = (
    r"(test_control_flow.py|test_parameters.py)::\w+\[(deferred-3-|cuda-.*stage=[012])",
    r"test_engine_gradients.py::\w+\[shared-|test_random_habits.py::\w+\[shared-3-",
    r"test_splitting.py::test_on_four_ranks\[shared-4-beside_data_parallelism.*stage=1",
    r"test_shard_checkpoints.py::\w+\[deferred-3-.*stage=[012]|test_shard_gradients.py::\w+\[deferred-3-",
    r"(test_shard_optimizer.py|test_engine_construction.py)::\w+\[deferred-3-",
    r"(test_quantised.py|test_engine_optimizers.py|test_engine_reaching_in.py)::\w+\[deferred-3-.*stage=[012]",
    r"(test_parameter_habits.py|test_unseen_reads.py|test_random_habits.py)::\w+\[shared-2-",
    r"test_early_update.py::\w+\[(deferred-|cuda-2-what_a_script.*fp16)",
    r"test_memory.py::test_memory\[(torch-|.*(300_steps-stage=0|destroy=False|way=clones))",
    r"test_memory.py::test_traffic\[torch-.*stage=[01]",
    r"test_memory_kinds.py::test_kinds\[(torch-|shared-.*stage 1)",
    r"test_interruptions.py::\w+\[cuda-.*(stage=[012]|set_to_none=False|number=10)",
    r"check_installs.py::(test_a_git_url|test_an_editable_install|test_one_package_brings_only_what_it_needs)",
    r"check_libraries.py::\w+\[run-(train-[02]|configured-2|dpo-2|grpo-2|loop-1|mixture-2-experts|fit-3-offload)\]",
    r"check_libraries.py::\w+\[(accelerate-(loop-[02]|several-2)|torchrun-resume-2)\]",
    r"test_savings.py::\w+\[deferred-",
    r"test_device_offload_passes.py::.*(case=(torch-fp32|on_device)|optimizer=torch|budget=1\])",
    r"test_random_layouts.py::\w+\[cuda-.*seed=[345]",
    r"test_two_hosts.py::test_a_torchrun_job",
    r"check_launchers.py::test_a_launcher_for_each_host.*mpich",
    r"test_splitting.py::test_on_four_ranks\[cuda-4-beside_data_parallelism.*(stage=1|sizes=\((2, 1|4, 1)\))",
    r"test_random_models.py::\w+\[(torch-3|deferred|shared-3-.*seed=([6-9]|1\d))",
    r"test_transformers_models.py::(\w+\[torch-|test_inductor)",
    r"test_cli_demo.py::test_on_two_simulated_gpus|test_example.py::test_the_example_learns",
    r"test_gpu_check.py::test_a_part_of_the_rehearsal|test_three_hosts.py::test_one_host_is_lost",
    r"check_libraries.py::test_lightnings_own_strategies_on_a_simulated_gpu",
)
QUICK = (
    # What starts few processes, or none.
    r"^packages/(compile-passes|offload|precision|zero-partition)/",
    r"test_checkpoint_exports.py|test_checkpoint_tools.py|test_deepspeed_files.py|test_store_format.py",
    r"test_cli_check.py|test_cli_placement.py|test_comm_parts.py|/test_config_|test_data.py|test_schedules.py",
    r"test_kernels_ops.py|test_kernels_properties.py|test_kernels_update.py",
    r"test_engine_planning.py|test_released_checkpoints.py|test_lint.py|test_tiers.py",
    # The engine on two ranks, under the cheapest transport that a file has.
    r"/test_engine_\w+\.py::\w+\[shared-2-",
    r"test_shard_gradients.py::\w+\[shared-2-",
    r"(test_compile.py|test_control_flow.py|test_mixed_precision.py|test_parameters.py)::\w+\[shared-2-",
    r"(test_monitoring.py|test_reduction_options.py|test_script_helpers.py|test_step_costs.py)::\w+\[shared-2-",
)
# Workers take files in this order and then the rest, so that no long file is left for the end.
LONGEST = (
    "check_deepspeed_runs.py",
    "check_installs.py",
    "check_libraries.py",
    "test_memory.py",
    "test_random_models.py",
    "test_control_flow.py",
    "test_transformers_models.py",
    "test_libraries.py",
    "test_compile.py",
    "test_engine_offload.py",
    "test_parameter_habits.py",
    "test_random_habits.py",
    "test_engine_gradients.py",
)


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if any(re.search(line, item.nodeid) for line in SLOW):
            item.add_marker("slow")
        if any(re.search(line, item.nodeid) for line in COVERED) and item.get_closest_marker("slow"):
            item.add_marker("covered")
        if any(re.search(line, item.nodeid) for line in QUICK) and not item.get_closest_marker("slow"):
            item.add_marker("quick")
    items.sort(key=lambda item: LONGEST.index(item.path.name) if item.path.name in LONGEST else len(LONGEST))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if isinstance(collector, pytest.Module) and report.passed and not report.result:
        report.outcome = "failed"
        report.longrepr = f"{collector.nodeid} has no tests, so nothing in it runs: add a test_ function, or rename it."
    return report
