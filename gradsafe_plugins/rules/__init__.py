"""One file a rule: events in, alarms out."""
