"""The array operations. A call checks its arguments, makes a plan and runs it on a backend."""
