"""The definition of a routed model, and loading one."""
