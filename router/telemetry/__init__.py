"""What the router records for operators: logs, crash reports and the timeline."""
