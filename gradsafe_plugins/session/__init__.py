"""One checked run: the plan of what is switched on, the window, the policy and the report."""
