"""The back-test report: a self-contained HTML page without scripts."""

from streamlogit.offline.backtest.report.report import Report

__all__ = ["Report"]
