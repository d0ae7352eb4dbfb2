"""What hooks torch and tells the ledger: saves, writes, readers and the scopes of a patch."""
