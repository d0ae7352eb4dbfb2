"""What is done about a fault: snapshots, lasting patches and anomaly mode."""
