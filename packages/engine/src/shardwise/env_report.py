"""`shardwise report`, where programs find DeepSpeed's report."""

from shardwise._cli import _report


def main(hide_operator_status: bool = False, hide_errors_and_warnings: bool = False) -> None:
    """Print versions, devices, transports and kernels.

    Args:
        hide_operator_status: Leave out the kernels.
        hide_errors_and_warnings: The report has none, which satisfies both values.
    """
    _report.show(with_kernels=not hide_operator_status)


if __name__ == "__main__":
    main()
